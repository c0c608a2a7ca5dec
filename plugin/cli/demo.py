"""`gpu-dra demo`: runs the real daemon on a simulated node."""

import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from plugin.cli.parsing import Parser, UsageError
from plugin.cli.tour import Tour, demo_gpus
from plugin.sim.node import SimNode
from plugin.sim.sandbox import Sandbox


def run(prog: str, argv: list[str]) -> int:
    parser = Parser(prog, "Show the daemon at work on a simulated node with eight GPUs.")
    parser.add_argument(
        "--serve",
        metavar="FOLDER",
        type=Path,
        help="keep the simulated node in FOLDER and serve it to this machine's real kubelet, as "
        "root; all other flags go to `gpu-dra serve`",
    )
    options, others = parser.parse_known_args(argv)
    if options.serve:
        _serve(options.serve.absolute(), others)
    if others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")

    # The daemon's sockets go here, and their paths must be short.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 40 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="gpu-dra-", dir=parent) as folder:
        node = SimNode.build(Path(folder), demo_gpus())
        with closing(Sandbox(node.root, node.environment)) as sandbox:
            Tour(node, sandbox).run()
    return 0


def _serve(folder: Path, flags: list[str]) -> NoReturn:
    if os.geteuid() != 0:
        raise UsageError("--serve makes device files for real containers; run it as root")
    if (folder / "sim").is_dir():
        node = SimNode(folder)
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is in use and is not a simulated node; name a new folder")
    else:
        node = SimNode.build(folder, demo_gpus(), real_nodes=True)
    os.execve(sys.executable, [*Sandbox.command, *flags], os.environ | node.environment)
