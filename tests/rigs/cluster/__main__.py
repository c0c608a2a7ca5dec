"""A disposable single-node Kubernetes cluster for tests, without Docker or a registry.

Every component runs inside one set of private namespaces (mount, network, PID, IPC,
UTS). Ending the first process of that PID namespace ends all the others, and the
mounts and network devices disappear with them. See README.md.

Environment:
  CLUSTER_STATE  this instance's directory (default /var/tmp/k8s-test-cluster)
  CLUSTER_CACHE  downloaded tools, shared by instances (default ~/.cache/k8s-test-cluster)
"""

import argparse
import os
import sys
from pathlib import Path

from .components import boot, start, stop
from .isolation import init
from .layout import CONTROL_PLANE, NODE, PRODUCT_IMAGE, SCRATCH, SELF, settings
from .lifecycle import down, up
from .namespaces import require_inside, run
from .oneshot import run_in_fresh_cluster
from .shell import Failure, say
from .tools import KUBERNETES, install

VERSIONS = f"{', '.join(KUBERNETES)} or a full version such as 1.34.3"


def switches(text: str) -> dict[str, str]:
    """Parse `A,B=false` as A=true and B=false."""
    pairs = (item.partition("=") for item in text.split(",") if item)
    return {name: value or "true" for name, _, value in pairs}


def kubernetes_version(text: str) -> str:
    version = KUBERNETES.get(text, text)
    if len(parts := version.split(".")) != 3 or not all(part.isdigit() for part in parts):
        raise argparse.ArgumentTypeError(f"expected {VERSIONS}")
    return version


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog=f"python -m {__package__}",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = top.add_subparsers(dest="action", required=True, metavar="COMMAND")

    versions = argparse.ArgumentParser(add_help=False)
    versions.add_argument("--kubernetes", type=kubernetes_version, default="1.34",
                          metavar="VERSION", help=f"{VERSIONS} (default 1.34)")  # fmt: skip
    versions.add_argument("--debian-suite", choices=["trixie", "sid"], default="trixie",
                          help="for containerd 1.7 (trixie, default) or 2.x (sid)")  # fmt: skip
    commands.add_parser("install", parents=[versions], help="download the tools (`up` does so too)")

    options = argparse.ArgumentParser(add_help=False, parents=[versions])
    options.add_argument("--control-plane-only", action="store_true",
                         help="no kubelet and no containerd")  # fmt: skip
    options.add_argument("--build-image", action="store_true",
                         help=f"build the Dockerfile and load it as {PRODUCT_IMAGE}")  # fmt: skip
    options.add_argument("--feature-gates", type=switches, default={}, metavar="A,B=false",
                         help="for all components")  # fmt: skip
    options.add_argument("--runtime-config", type=switches, default={}, metavar="GROUP/VERSION,...",
                         help="API versions to switch on or off")  # fmt: skip
    options.add_argument("--verbosity", type=int, default=2,
                         help="log level of the components (default 2)")  # fmt: skip
    commands.add_parser("up", parents=[options], help="start a cluster and wait until it is ready")

    sub = commands.add_parser("test", parents=[options], help="`up`, `run` and `down` in one")
    sub.add_argument("argv", nargs=argparse.REMAINDER, metavar="-- CMD")
    sub = commands.add_parser("run", help="run a command on the node, with KUBECONFIG set")
    sub.add_argument("argv", nargs=argparse.REMAINDER, metavar="CMD")
    sub = commands.add_parser("load-image", help="import a Docker or OCI image archive")
    sub.add_argument("archive", type=Path)
    for action in ("stop", "start", "restart"):
        sub = commands.add_parser(action, help=f"{action} one component")
        sub.add_argument("component", choices=CONTROL_PLANE + NODE)
    commands.add_parser("down", help="end the cluster and delete its state")
    return top


def internal(action: str, name: str = "") -> None:
    require_inside()
    if action == "_init":
        init()
    if action == "_boot":
        boot()
    if action in ("_stop", "_restart"):
        stop(name)
    if action in ("_start", "_restart"):
        start(name)


def main(argv: list[str]) -> None:
    if argv and argv[0].startswith("_"):
        internal(*argv)
        return
    args = parser().parse_args(argv)
    if args.action == "install":
        install(args.kubernetes, args.debian_suite)
    elif args.action in ("up", "down", "test") and SCRATCH.exists():
        raise Failure(f"`{args.action}` does not work on the node")
    elif args.action == "test":
        if len(args.argv) < 2 or args.argv[0] != "--":
            raise Failure("usage: test [OPTIONS OF up] -- CMD...")
        sys.exit(run_in_fresh_cluster(argv[1 : argv.index("--")], args.argv[1:]))
    elif os.geteuid() != 0:
        raise Failure("this needs root")
    elif args.action == "up":
        up(args)
    elif args.action == "down":
        down()
    elif args.action == "run":
        run(*(args.argv or ["bash"]))
    elif args.action == "load-image":
        if settings()["control_plane_only"]:
            raise Failure("this cluster has no containerd")
        run("ctr", "images", "import", args.archive.resolve())
    else:
        run(*SELF, f"_{args.action}", args.component)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except Failure as failure:
        say(str(failure))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
