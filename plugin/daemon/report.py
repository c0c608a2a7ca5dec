"""Describes the node for the commands. It only reads, and takes none of the daemon's locks."""

from collections.abc import Iterator

from cdi.nvidia import CONTROL_NODES
from plugin.claims.plan import Grant, Plan
from plugin.daemon.core import Core
from plugin.inventory.resources import build_resources
from plugin.inventory.snapshot import Gpu, Snapshot
from plugin.model import report
from plugin.model.changes import Partition
from plugin.model.device import DeviceType
from plugin.model.roles import DRA
from plugin.model.topology import closeness, path_name


def describe(core: Core, *, live: bool) -> report.NodeReport:
    snapshot, settings, plans = core.inventory.snapshot, core.settings.current, core.store.plans()
    resources, unfit = build_resources(snapshot, settings, {})
    served: dict[str, set[str]] = {address: set() for address in snapshot.gpus}
    withheld: dict[str, str] = {}
    for name, resource in resources.items():
        for unit in resource.units.values():
            if unit.healthy:
                served[unit.gpu.address].add(name)
            else:
                withheld[unit.gpu.address] = unit.gpu.why_not

    def offer(gpu: Gpu) -> list[str] | str:
        """What the GPU offers, or why it offers nothing."""
        if why_not := gpu.why_not or withheld.get(gpu.address):
            return why_not
        if gpu.role.api == DRA:
            names = [device.name for device in gpu.devices]
            return (
                names
                if settings.with_dra
                else "its role is `api: dra`, which this command does not serve"
            )
        why = (p.message.partition("offer: ")[2] for p in unfit if p.message.startswith(str(gpu)))
        return sorted(served[gpu.address]) or next(why, "the device plugin does not serve it")

    with_mps_pods = settings.image_name and settings.enabled("MPSSupport")
    return report.NodeReport(
        live=live,
        gpus=[_gpu(gpu, snapshot, plans, offer(gpu)) for gpu in snapshot.gpus.values()],
        claims=sorted(
            (_claim(plan, snapshot) for plan in plans), key=lambda c: (c.namespace, c.name)
        ),
        problems=[
            report.ProblemReport(reason=p.reason, message=p.message, blocking=p.blocking)
            for p in core.status.summary().problems
        ],
        driver=_driver(snapshot),
        module_version=core.sysfs.module_version(),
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


def _gpu(
    gpu: Gpu, snapshot: Snapshot, plans: list[Plan], offer: list[str] | str
) -> report.GpuReport:
    facts, card = gpu.facts, gpu.card
    known = facts and not (gpu.reason or gpu.pending or gpu.switch or gpu.is_prebound)
    holders = [f"claim {plan.claim.ref}" for plan in plans if gpu.address in plan.addresses]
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
        health="unhealthy" if gpu.verdict else "healthy" if known else "unknown",
        mig=_mig(gpu),
        holders=sorted(holders) + [f"pod {pod}" for pod in gpu.pods],
        devices=[] if isinstance(offer, str) else offer,
        why_not=offer if isinstance(offer, str) else None,
        passthrough_obstacle=gpu.obstacle or None,
        stuck=[f"{change.undoing}: {change.failure}" for change in gpu.changes if change.failure],
        links={
            other.address: path_name(closeness(card, gpu.nvlinks, other.card, other.nvlinks))
            for other in snapshot.gpus.values()
            if other is not gpu
        },
        persistence=facts.persistence if facts and known else None,
    )


def _mig(gpu: Gpu) -> report.MigReport | None:
    if gpu.facts is None or gpu.is_prebound or not (mig := gpu.facts.mig).profiles:
        return None
    ours = {change.placement for change in gpu.changes if isinstance(change, Partition)}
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


def _claim(plan: Plan, snapshot: Snapshot) -> report.ClaimReport:
    ref = plan.claim.ref
    states = {
        "held": plan.adopted and not plan.done,
        "adopted": plan.adopted,
        "salvaged": plan.salvaged,
        "prepared": plan.done,
    }
    devices = [
        report.DeviceReport(
            name=grant.allocation.device,
            type=grant.type.value,
            address=grant.address,
            request=grant.allocation.request,
            mode=_mode(grant),
        )
        for grant in plan.grants
    ]
    return report.ClaimReport(
        namespace=ref.namespace,
        name=ref.name,
        uid=ref.uid,
        state=next((state for state, holds in states.items() if holds), "preparing"),
        pods=list(plan.claim.pods),
        devices=devices,
        restores=list(dict.fromkeys(_restores(plan, snapshot))),
    )


def _mode(grant: Grant) -> str:
    if grant.allocation.admin:
        return "admin"
    if grant.is_passthrough:
        return "passthrough"
    if grant.sharing:
        return "mps" if grant.mps else "time-slicing"
    return "shared" if grant.allocation.share_id else "exclusive"


def _restores(plan: Plan, snapshot: Snapshot) -> Iterator[str]:
    for gpu in (gpu for address, gpu in snapshot.gpus.items() if address in plan.addresses):
        for change in reversed(gpu.changes):
            if change.belongs_to(plan.claim.ref.uid):
                others = len(change.claims) > 1
                yield f"{gpu}: {change.undoing}" + ", after its last user" * others
    for grant in (grant for grant in plan.held if grant.type == DeviceType.VFIO):
        why = "the Go driver recorded no earlier driver" if plan.adopted else "it was there before"
        yield f"{grant}: nothing; it stays on {grant.found_on or 'VFIO'}, since {why}"


def _driver(snapshot: Snapshot) -> report.DriverReport | None:
    if (driver := snapshot.driver) is None:
        return None
    gpus = (
        gpu for gpu in snapshot.gpus.values() if not (gpu.reason or gpu.switch or gpu.is_prebound)
    )
    paths = [f"/dev/nvidia{gpu.facts.minor}" for gpu in gpus if gpu.facts]
    paths += CONTROL_NODES[:2] if paths else ()
    missing = [driver.dev_root.on_host(path) for path in paths if not driver.dev_root.exists(path)]
    return report.DriverReport(
        root=driver.files.root.host, version=driver.files.version, missing_nodes=missing
    )
