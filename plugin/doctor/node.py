"""Checks the node: its driver, GPUs, IOMMU, kubelet registration and stored state."""

from collections.abc import Iterator
from pathlib import Path

from plugin.deviceplugin.resources import GPU_RESOURCE
from plugin.doctor.finding import Finding, failures, reported
from plugin.host.instance import CONTROL_SOCKET, is_served
from plugin.kubelet.pod_resources import PodResources
from plugin.model.availability import Reason
from plugin.model.gpu import is_vfio_driver
from plugin.model.iommu import NO_IOMMU
from plugin.model.report import NodeReport
from plugin.model.roles import DEVICE_PLUGIN


def check_driver(report: NodeReport) -> Iterator[Finding]:
    driver, module = report.driver, report.module_version
    if driver is None:
        unneeded = Finding("driver root", "skip", "no GPU needs the driver")
        missing = [
            Finding("driver root", "fail", text) for text in reported(report, "DriverMissing")
        ]
        yield from missing or [unneeded]
        return
    yield Finding("driver root", "ok", f"driver {driver.version} is under {driver.root}")
    if module and "." in driver.version and module != driver.version:
        faults = [f"it is {module}, but the libraries are {driver.version}; reload it, or reboot"]
    else:
        faults = reported(report, "DriverMissing")
    yield from failures("kernel module", faults, f"it is {module}" if module else "no GPU needs it")
    advice = "run nvidia-smi and `nvidia-modprobe -u -c=0` on the host, or set --nvidia-dev-root"
    missing_nodes = (f"{path} does not exist; {advice}" for path in driver.missing_nodes)
    yield from failures("device nodes", missing_nodes, "all are there")
    for message in reported(report, "HookMissing"):
        yield Finding("CDI hook", "warn", message)


def check_gpus(report: NodeReport) -> Iterator[Finding]:
    reasons = ("NoGpus", "UnsupportedPlatform", "NvmlUnavailable", "GpuUnhealthy", "GpuUnavailable")
    faults = reported(report, *reasons)
    for gpu in report.gpus:  # The status tells of these by their cause, and not GPU by GPU.
        if gpu.reason in (Reason.CONFIG_UNREAD, Reason.DEVICE_FILE_MISSING, Reason.SCAN_STALLED):
            faults.append(f"{gpu.name} ({gpu.address}) is not on offer: {gpu.why_not}")
    offered = sum(bool(gpu.devices) for gpu in report.gpus)
    count = f"{offered} of {len(report.gpus)} are on offer"
    if not faults and reported(report, "DriverMissing"):
        yield Finding("GPUs", "skip", f"{count}; mend the driver first")
    else:
        yield from failures("GPUs", faults, count)
    for message in reported(
        report, "ResetNeeded", "InstanceUnusable", "KernelLogUnreadable", "GpusNotIsolated"
    ):
        yield Finding("GPUs", "warn", message)
    cold = [g.address for g in report.gpus if g.persistence is False and not g.role["exclude"]]
    if cold:
        message = (
            f"persistence mode is off for {', '.join(cold)}, so each open takes seconds and "
            "health is checked seldom; run nvidia-persistenced"
        )
        yield Finding("persistence", "warn", message)


def check_iommu(report: NodeReport) -> Iterator[Finding]:
    gpus = [
        gpu for gpu in report.gpus if not gpu.role["exclude"] and gpu.role["passthrough"] != "never"
    ]
    wanted = [
        gpu for gpu in gpus if is_vfio_driver(gpu.driver) or gpu.role["passthrough"] == "on-demand"
    ]
    if not wanted and gpus and all(gpu.iommu_group is None for gpu in gpus):
        yield Finding("IOMMU", "warn", f"passthrough is off: {NO_IOMMU}")
        return
    faults = (
        f"{gpu.address} cannot be passed through: {gpu.passthrough_obstacle}"
        for gpu in wanted
        if gpu.passthrough_obstacle
    )
    fine = f"the groups of all {len(wanted)} GPUs meant for passthrough are viable"
    yield from failures("IOMMU", faults, fine if wanted else "no GPU is meant for passthrough")


def check_kubelet(report: NodeReport, data_dir: Path) -> Iterator[Finding]:
    faults = reported(report, "NotRegistered", "SpecNotWritten")
    is_stalled = not report.live and is_served(data_dir / CONTROL_SOCKET)
    if is_stalled:
        faults = ["the daemon is running but does not answer; if this lasts, restart it"]
    elif not report.live:
        faults = [f"no daemon answers in {data_dir}; start it, or read its log"]
    yield from failures("registration", faults, "the kubelet has registered us")

    if is_stalled:
        yield Finding("rival plugin", "skip", "only the daemon can tell its own sockets")
        return
    rivals = reported(report, "RivalPlugin")
    if not report.live and is_served(socket := data_dir / "dra.sock"):
        rivals.append(f"something else is serving on {socket}; stop that plugin")
    ours = report.live and any(gpu.role["api"] == DEVICE_PLUGIN for gpu in report.gpus)
    served = PodResources(Path(report.setup.pod_resources_socket)).served_resources() or ()
    if GPU_RESOURCE in served and not ours:
        rivals.append(f"another device plugin serves {GPU_RESOURCE}, and so the same GPUs; stop it")
    yield from failures("rival plugin", rivals, "there is none")


def check_state(report: NodeReport) -> Iterator[Finding]:
    advice = "we keep trying; if it lasts, reboot the node"
    stuck = (f"{gpu.address}: cannot {what}; {advice}" for gpu in report.gpus for what in gpu.stuck)
    yield from failures("stuck changes", stuck, "no rebind or other change awaits its undo")
    reasons = (
        "Stalled",
        "StateDamaged",
        "StateNotSaved",
        "CheckpointDamaged",
        "ClaimNotAdopted",
        "ClaimDegraded",
    )
    yield from failures(
        "state", reported(report, *reasons), f"{len(report.claims)} claims are prepared"
    )
    for message in reported(report, "UnknownChange"):
        yield Finding("state", "warn", message)
    yield from failures(
        "configuration", reported(report, "ConfigMissing", "ConfigInvalid"), "it is valid"
    )
    for message in reported(
        report, "SelectorUnmatched", "ConfigKeyIgnored", "RolePending", "PortUnavailable"
    ):
        yield Finding("configuration", "warn", message)
