"""Reports of a healthy node, for a test to spoil."""

from msgspec.structs import replace

from plugin.model.report import (
    DriverReport,
    GpuReport,
    NodeReport,
    ProblemReport,
    Setup,
    role_fields,
)
from plugin.model.roles import Role


def gpu_report(n=0, role=None, **fields):
    healthy = GpuReport(
        address=f"0000:{n + 1:02x}:00.0",
        name=f"gpu-{n}",
        product="NVIDIA H100 80GB HBM3",
        uuid=f"GPU-{n}",
        minor=n,
        driver="nvidia",
        iommu_group=str(n),
        numa_node=0,
        role=role_fields(role or Role()),
        next_role=None,
        health="healthy",
        mig=None,
        holders=[],
        devices=[f"gpu-{n}"],
        why_not=None,
        passthrough_obstacle=None,
        stuck=[],
        links={},
    )
    return replace(healthy, **fields)


def node_report(*reasons, setup=(), **fields):
    """Each of the problems has the message `<reason> happened`."""
    usual = Setup("node", "", "/", "/var/run/cdi", "", True, True, None)
    healthy = NodeReport(
        live=True,
        gpus=[gpu_report()],
        claims=[],
        problems=[ProblemReport(reason, f"{reason} happened", False) for reason in reasons],
        driver=DriverReport("/", "570.1.2", []),
        module_version="570.1.2",
        setup=replace(usual, **dict(setup)),
    )
    return replace(healthy, **fields)
