"""`gpu-dra devices`: lists the node's GPUs, their roles and health, or their topology."""

from collections import Counter
from collections.abc import Iterator

from plugin.cli import node
from plugin.cli.output import NO_DAEMON, print_json, print_table
from plugin.cli.parsing import Parser
from plugin.model.report import GpuReport, MigReport, role_fields
from plugin.model.roles import Role

_LEGEND = """\
NVn: n NVLinks   PIX: one PCIe switch   PXB: several switches   PHB: one host bridge
NODE: one NUMA node   SYS: across NUMA nodes"""


def run(prog: str, argv: list[str]) -> int:
    parser = Parser(prog, "List every NVIDIA GPU on the bus, and why any is not on offer.")
    parser.add_argument("--topology", action="store_true", help="show how the GPUs are connected")
    options, settings = node.parse(parser, argv)
    report = node.node_report(settings)
    if options.output == "json":
        print_json({"live": report.live, "gpus": report.gpus})
        return 0
    if not report.gpus:
        print("No NVIDIA GPU is on the PCI bus.")
    elif options.topology:
        show_topology(report.gpus)
    else:
        show_gpus(report.gpus)
    if not report.live:
        print(f"\n{NO_DAEMON}")
    return 0


def show_gpus(gpus: list[GpuReport]) -> None:
    columns = ("NAME", "ADDRESS", "DRIVER", "GROUP", "NUMA", "ROLE", "HEALTH", "MIG", "HOLDER")
    print_table(
        columns,
        (
            (
                gpu.name,
                gpu.address,
                gpu.driver,
                gpu.iommu_group,
                gpu.numa_node,
                _role(gpu.role),
                gpu.health,
                _layout(gpu.mig),
                [h.removeprefix("claim ") for h in gpu.holders],
            )
            for gpu in gpus
        ),
    )
    if notes := [(gpu.name or gpu.address, note) for gpu in gpus for note in _notes(gpu)]:
        print()
        print_table(("", ""), notes)


def show_topology(gpus: list[GpuReport]) -> None:
    """Print the matrix of paths. Columns are headed by row number, so that sixteen GPUs fit."""
    print_table(
        ("#", "NAME", *map(str, range(len(gpus)))),
        (
            (n, gpu.name or gpu.address, *(gpu.links.get(other.address, "X") for other in gpus))
            for n, gpu in enumerate(gpus)
        ),
        gap=1 if len(gpus) > 8 else 2,
    )
    print(f"\n{_LEGEND}")


def _role(role: dict[str, object]) -> list[str]:
    """List how the role differs from that of a plain GPU served through DRA."""
    usual = role_fields(Role())
    words = {"exclude": "excluded", "mig": "{}-mig", "shares": "shares={}", "passthrough": "{}"}
    if role["passthrough"] == "never":
        words["passthrough"] = "no-vfio"
    return [words.get(k, "{}").format(v) for k, v in role.items() if v != usual.get(k)] or ["dra"]


def _layout(mig: MigReport | None) -> list[str]:
    if mig is None:
        return []
    counts = Counter(instance.profile for instance in mig.instances)
    return [f"{n}x{profile}" for profile, n in counts.items()] or ["on" if mig.enabled else "off"]


def _notes(gpu: GpuReport) -> Iterator[str]:
    if gpu.why_not:
        yield f"is not on offer: {gpu.why_not}"
    elif gpu.passthrough_obstacle:
        yield f"cannot be passed through: {gpu.passthrough_obstacle}"
    if gpu.next_role:
        yield f"takes the role {', '.join(_role(gpu.next_role))} once it is free"
    if gpu.mig and gpu.mig.pending != gpu.mig.enabled:
        yield f"turns MIG mode {'on' if gpu.mig.pending else 'off'} at its next reset"
