"""What the daemon must make of NVML's answers, on real GPUs and on simulated ones alike."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from plugin.model.quantity import parse_quantity
from plugin.sim.sandbox import Sandbox
from tests.support.waiting import wait_for

QUERY = "uuid,pci.bus_id,name,memory.total,driver_version,compute_cap,mig.mode.current"


@dataclass(frozen=True)
class ReportedGpu:
    """A GPU as nvidia-smi describes it."""

    minor: int
    uuid: str
    address: str
    product: str
    memory_mib: int | None
    driver_version: str
    compute_capability: str
    mig_enabled: bool
    mig_uuids: tuple[str, ...]

    @classmethod
    def parse(cls, line: str, minor: int, mig_uuids: Iterable[str]) -> "ReportedGpu":
        """From a line of `nvidia-smi --query-gpu=QUERY --format=csv,noheader,nounits`."""
        uuid, bus_id, product, memory, driver, capability, mig = line.split(", ")
        address = bus_id.lower().removeprefix("0000")
        memory_mib = int(memory) if memory.isdigit() else None
        mode = mig == "Enabled", tuple(mig_uuids)
        return cls(minor, uuid, address, product, memory_mib, driver, capability, *mode)

    @property
    def device(self) -> str:
        return f"gpu-{self.minor}"


def nvidia_smi(*flags: str) -> str:
    return subprocess.check_output(["nvidia-smi", *flags], text=True, timeout=120)


def reported_gpus() -> list[ReportedGpu]:
    listing = nvidia_smi(f"--query-gpu={QUERY}", "--format=csv,noheader,nounits")
    return [_describe(line) for line in listing.splitlines()]


def _describe(line: str) -> ReportedGpu:
    """The minor is not among the fields that can be queried, so it comes from the long report."""
    uuid = line.partition(",")[0]
    report = nvidia_smi("--query", f"--id={uuid}")
    [minor] = re.findall(r"Minor Number\s*: (\d+)", report)
    below = nvidia_smi("-L").partition(uuid)[2].partition("\nGPU ")[0]
    # A compute instance that is only part of its GPU instance is named like 1c.3g.40gb.
    return ReportedGpu.parse(line, int(minor), re.findall(r"MIG \d+g.*UUID: (MIG-[^)]+)", below))


class NvmlContract:
    """Subclass this where two fixtures exist: `gpus`, and a `sandbox` whose daemon has started.

    `gpus` are those that nvidia-smi lists. In a container, sysfs may show others too.
    """

    @pytest.fixture(autouse=True)
    def whole_gpus(self, sandbox, gpus):
        """The GPUs that should be on offer, once they are."""
        whole = [gpu for gpu in gpus if not gpu.mig_enabled]
        names = {gpu.device for gpu in whole}
        sandbox.wait_for(lambda: names <= sandbox.devices().keys(), f"the devices {names}")
        return whole

    def test_exactly_the_whole_gpus_that_nvml_can_open_are_published(self, sandbox, whole_gpus):
        devices = sandbox.devices().items()
        uuids = {name: device["uuid"] for name, device in devices if device["type"] == "gpu"}
        assert uuids == {gpu.device: gpu.uuid for gpu in whole_gpus}

    def test_exactly_the_mig_instances_that_exist_are_published(self, sandbox, gpus):
        def published():
            devices = (d for d in sandbox.devices().values() if d["type"] == "mig")
            return {device["uuid"]: device["parentUUID"] for device in devices}

        parents = {uuid: gpu.uuid for gpu in gpus for uuid in gpu.mig_uuids}
        sandbox.wait_for(lambda: published() == parents, f"the instances {parents}")

    def test_attributes_agree_with_nvidia_smi(self, sandbox, whole_gpus):
        for gpu in whole_gpus:
            device = sandbox.devices()[gpu.device]
            assert device["resource.kubernetes.io/pciBusID"] == gpu.address
            assert device["productName"] == gpu.product
            assert device["driverVersion"] == _semver(gpu.driver_version)
            assert device["cudaComputeCapability"] == _semver(gpu.compute_capability)
            assert re.fullmatch(r"\d\d\.\d+\.0", device["cudaDriverVersion"])
            assert "Unknown" not in (device["brand"], device["architecture"])

    def test_memory_agrees_with_nvidia_smi(self, sandbox, whole_gpus):
        devices = {d["name"]: d for item in sandbox.slices() for d in item["spec"]["devices"]}
        for gpu in whole_gpus:
            memory = devices[gpu.device].get("capacity", {}).get("memory")
            memory_mib = memory and parse_quantity(memory["value"]) / 2**20
            assert memory_mib == pytest.approx(gpu.memory_mib, abs=1)

    def test_a_claim_gets_its_gpu_and_a_driver_that_works(self, sandbox, whole_gpus):
        gpu = whole_gpus[-1]
        claim = sandbox.allocate("contract", gpu.device)

        container = sandbox.prepare(claim)

        gpu_nodes = [path for path in container.nodes if re.fullmatch(r"/dev/nvidia\d+", path)]
        assert gpu_nodes == [f"/dev/nvidia{gpu.minor}"]
        assert "/dev/nvidiactl" in container.nodes
        files = {Path(inside).name: Path(outside) for inside, outside in container.mounts.items()}
        assert f"libcuda.so.{gpu.driver_version}" in files
        loader = {"LD_LIBRARY_PATH": str(files[f"libnvidia-ml.so.{gpu.driver_version}"].parent)}
        report = subprocess.check_output([files["nvidia-smi"]], env=loader, text=True, timeout=120)
        assert gpu.driver_version in report

        sandbox.unprepare(claim)
        assert list(sandbox.cdi_dir.iterdir()) == []

    def test_no_process_of_ours_holds_a_gpu_when_idle(self, sandbox):
        assert str(sandbox.log_file) in _open_files(sandbox), "cannot see the daemon in /proc"
        wait_for(
            lambda: not any("/dev/nvidia" in path for path in _open_files(sandbox)),
            "the daemon and its workers to close /dev/nvidia*",
        )


def _semver(version: str) -> str:
    major, minor, patch, *_ = *map(int, version.split(".")), 0
    return f"{major}.{minor}.{patch}"


def _open_files(sandbox: Sandbox) -> Iterator[str]:
    """Of the daemon and all that it started, which are known by the environment they inherit."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.fsencode(sandbox.kubeconfig) in (process / "environ").read_bytes():
                yield from map(os.path.realpath, (process / "fd").iterdir())
