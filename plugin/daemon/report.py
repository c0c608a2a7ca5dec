"""Describes the node for the commands. It reads only memory, so a stall cannot hold it up."""

from collections.abc import Iterator

from cdi.nvidia import CAPABILITY_NODE
from plugin.claims.plan import ClaimPlan, Phase, PlannedDevice
from plugin.daemon.core import Core
from plugin.deviceplugin.resources import list_resources
from plugin.inventory.snapshot import GpuSnapshot, Snapshot
from plugin.model import report
from plugin.model.availability import Reason
from plugin.model.device import DeviceType
from plugin.model.topology import closeness, path_name


def describe(core: Core, *, live: bool) -> report.NodeReport:
    snapshot, settings, plans = core.inventory.snapshot, core.settings.current, core.claims.plans()
    offers = _offers(snapshot)
    with_mps_pods = settings.image_name and settings.enabled("MPSSupport")
    return report.NodeReport(
        live=live,
        gpus=[_gpu(gpu, snapshot, plans, offers[gpu.address]) for gpu in snapshot.gpus.values()],
        claims=sorted(
            (_claim(plan, snapshot) for plan in plans), key=lambda c: (c.namespace, c.name)
        ),
        problems=[
            report.ProblemReport(reason=p.reason, message=p.message, blocking=p.blocking)
            for p in core.status.summary().problems
        ],
        driver=_driver(snapshot),
        module_version=snapshot.module_version,
        setup=report.Setup(
            node_name=settings.node_name,
            kubeconfig=settings.kubeconfig,
            host_root=core.host.view,
            cdi_root=str(settings.cdi_root),
            pod_resources_socket=str(core.pod_resources.socket),
            with_dra=settings.with_dra,
            needs_cdi=settings.with_dra or settings.uses_cdi,
            mps_namespace=settings.namespace if with_mps_pods else None,
        ),
    )


def _offers(snapshot: Snapshot) -> dict[str, list[str]]:
    """What each GPU would be asked for by: its DRA devices, or its device-plugin resources."""
    offers: dict[str, list[str]] = {address: [] for address in snapshot.gpus}
    for gpu in snapshot.dra_gpus:
        offers[gpu.address] = [
            d.name for d in gpu.devices if d.exists or snapshot.server_keeps_counters
        ]
    for name, resource in sorted(list_resources(snapshot).items()):
        for address in {unit.gpu.address for unit in resource.units.values()}:
            offers[address].append(name)
    return offers


def _gpu(
    gpu: GpuSnapshot, snapshot: Snapshot, plans: list[ClaimPlan], offer: list[str]
) -> report.GpuReport:
    facts, card, availability = gpu.facts, gpu.card, gpu.availability
    known = gpu.has_current_facts
    claims = sorted(str(plan.claim.ref) for plan in plans if gpu.address in plan.addresses)
    return report.GpuReport(
        address=gpu.address,
        name=gpu.names.get(DeviceType.VFIO if gpu.is_prebound else DeviceType.GPU),
        product=facts.product if facts else card.product,
        uuid=facts.uuid if facts else None,
        minor=facts.minor if facts and known else None,
        driver=gpu.binding.driver,
        iommu_group=card.iommu_group,
        numa_node=card.numa_node,
        role=report.role_fields(gpu.role),
        next_role=report.role_fields(gpu.next_role) if gpu.next_role else None,
        health=_health(gpu),
        mig=_mig(gpu),
        holders=[f"claim {claim}" for claim in claims] + [f"pod {pod}" for pod in gpu.pods],
        devices=offer if availability.is_available else [],
        why_not=availability.message or None,
        passthrough_obstacle=gpu.obstacle or None,
        stuck=[f"{c.undo_action}: {c.undo_error}" for c in gpu.changes if c.undo_error],
        links={
            other.address: path_name(closeness(card, gpu.nvlinks, other.card, other.nvlinks))
            for other in snapshot.gpus.values()
            if other is not gpu
        },
        persistence=facts.persistence if facts and known else None,
        state=availability.state.value,
        reason=availability.reason.value,
    )


def _health(gpu: GpuSnapshot) -> str:
    if gpu.availability.reason == Reason.UNHEALTHY:
        return "unhealthy"
    return "healthy" if gpu.has_current_facts else "unknown"


def _mig(gpu: GpuSnapshot) -> report.MigReport | None:
    if gpu.facts is None or gpu.is_prebound or not (mig := gpu.facts.mig).profiles:
        return None
    ours = {change.mig_placement for change in gpu.changes}
    instances = [
        report.InstanceReport(
            profile=mig.profile(instance.placement).name,
            start=instance.placement.start,
            size=instance.placement.size,
            uuid=instance.uuid,
            ours=instance.placement in ours,
        )
        for instance in mig.instances
    ]
    return report.MigReport(enabled=mig.enabled, pending=mig.pending, instances=instances)


def _claim(plan: ClaimPlan, snapshot: Snapshot) -> report.ClaimReport:
    ref = plan.claim.ref
    devices = [
        report.DeviceReport(
            name=device.name,
            type=device.type.value,
            address=device.address,
            request=device.allocation.request,
            mode=_mode(device),
        )
        for device in plan.devices
    ]
    return report.ClaimReport(
        namespace=ref.namespace,
        name=ref.name,
        uid=ref.uid,
        state=plan.phase.value,
        pods=list(plan.claim.pods),
        devices=devices,
        restores=list(dict.fromkeys(_restores(plan, snapshot))),
    )


def _mode(device: PlannedDevice) -> str:
    if device.allocation.admin:
        return "admin"
    if device.is_passthrough:
        return "passthrough"
    if device.sharing:
        return "mps" if device.mps else "time-slicing"
    return "shared" if device.allocation.share_id else "exclusive"


def _restores(plan: ClaimPlan, snapshot: Snapshot) -> Iterator[str]:
    for gpu in snapshot.gpus.values():
        for change in reversed(gpu.changes):
            if change.is_owned_by(plan.uid):
                when = ", after its last user" if len(change.owners) > 1 else ""
                yield f"{gpu}: {change.undo_action}{when}"
    is_adopted = plan.phase in (Phase.ADOPTED, Phase.AWAITING_ADOPTION)
    why = "the Go driver recorded no earlier driver" if is_adopted else "it was there before"
    for device in plan.held:
        if device.type == DeviceType.VFIO:
            yield f"{device}: nothing; it stays on {device.found_on or 'VFIO'}, since {why}"


def _driver(snapshot: Snapshot) -> report.DriverReport | None:
    if (driver := snapshot.driver) is None:
        return None
    gpus = (gpu for gpu in snapshot.gpus.values() if gpu.availability.is_usable)
    files = (file for gpu in gpus if gpu.is_on_nvidia for file in gpu.missing_files)
    missing = sorted({f.host_path for f in files if not f.path.startswith(CAPABILITY_NODE)})
    return report.DriverReport(
        root=driver.files.root.host, version=driver.files.version, missing_nodes=missing
    )
