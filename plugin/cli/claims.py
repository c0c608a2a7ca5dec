"""`gpu-dra claims`: lists the prepared claims, and what unprepare will restore."""

from plugin.cli import node
from plugin.cli.output import NO_DAEMON, print_json, print_table
from plugin.cli.parsing import Parser
from plugin.model.claim_ref import ClaimRef
from plugin.model.report import ClaimReport


def run(prog: str, argv: list[str]) -> int:
    parser = Parser(prog, "List the prepared claims, and what unprepare will restore.")
    options, settings = node.parse(parser, argv)
    report = node.node_report(settings)
    if options.output == "json":
        print_json({"live": report.live, "claims": report.claims})
        return 0
    if report.claims:
        print_table(("CLAIM", "STATE", "PODS", "DEVICES"), map(_row, report.claims))
        if restores := [(_title(c), c.restores) for c in report.claims if c.restores]:
            print()
            print_table(("CLAIM", "UNPREPARE WILL"), restores)
    else:
        print("No claim is prepared.")
    if not report.live:
        print(f"\n{NO_DAEMON}")
    return 0


def _title(claim: ClaimReport) -> str:
    return str(ClaimRef(claim.namespace, claim.name, claim.uid))


def _row(claim: ClaimReport) -> tuple[object, ...]:
    devices = [d.name + ("" if d.mode == "exclusive" else f" ({d.mode})") for d in claim.devices]
    return _title(claim), claim.state, claim.pods, devices
