"""`gpu-dra health clear`: puts GPUs that a fault has withdrawn back on offer."""

import msgspec

from plugin.cli import node
from plugin.cli.output import print_json
from plugin.cli.parsing import Parser
from plugin.config.settings import Settings


def run(prog: str, argv: list[str]) -> int:
    parser = Parser(prog, "Put GPUs that a fault has withdrawn back on offer.")
    parser.add_argument("action", choices=["clear"])
    parser.add_argument(
        "gpus", metavar="GPU", nargs="*", help="a name, an address or a UUID; by default all"
    )
    options, settings = node.parse(parser, argv)
    names = [name.encode(errors="replace").decode() for name in options.gpus]
    answer = node.ask_daemon(settings, "POST", "/health/clear", msgspec.json.encode(names))
    cleared = msgspec.json.decode(answer) if answer else _clear_on_disk(settings, names)
    if options.output == "json":
        print_json({"cleared": cleared})
    else:
        print("\n".join(f"Cleared {a}." for a in cleared) or "There was no fault to clear.")
    return 0


def _clear_on_disk(settings: Settings, names: list[str]) -> list[str]:
    from plugin.daemon.offline import clear_faults_on_disk  # Slow to import, and seldom needed.

    return clear_faults_on_disk(settings, names)
