"""Creating and entering a cluster's namespaces."""

import ctypes
import os
import subprocess
import sys
from typing import NoReturn

from .layout import NODE_NAME, SCRATCH, SELF, STATE, settings
from .processes import live_pid, remember
from .shell import Failure, exit_status, forward_signals, sh, wait_for, write


def create_namespaces() -> None:
    log = write(STATE / "logs/init.log", "")
    with open(log, "a") as output:
        launcher = subprocess.Popen(
            ["unshare", "--mount", "--net", "--ipc", "--uts", "--pid", "--kill-child",
             "--mount-proc", "--propagation", "private", *SELF, "_init"],
            stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/",
            env=os.environ | {"CLUSTER_STATE": str(STATE)}, start_new_session=True,
        )  # fmt: skip
    remember("launcher", launcher.pid)
    isolated = STATE / "isolated"
    wait_for("the namespaces", lambda: isolated.exists() or launcher.poll() is not None)
    if not isolated.exists():
        raise Failure(f"could not set up the namespaces:\n{log.read_text()}")
    remember("init", int(sh("ps", "-o", "pid=", "--ppid", launcher.pid)))


def run(*argv: object) -> NoReturn:
    """Run a command in the cluster's namespaces, pass signals on, and exit as it does."""
    config, words = settings(), [str(word) for word in argv]
    if SCRATCH.exists():
        if not (STATE / "node/kubelet").samefile("/var/lib/kubelet"):
            raise Failure("one cluster cannot be reached from inside another")
        os.execvp("env", ["env", *words])
    if not (pid := live_pid("init")):
        raise Failure(f"the cluster in {STATE} is not running; run `up` first")

    # nsenter could join the PID namespace too, but would then keep signals from the command.
    with open(f"/proc/{pid}/ns/pid") as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0):
            raise Failure("could not join the cluster's PID namespace")
    child = subprocess.Popen(
        ["setpriv", "--pdeathsig=KILL",
         "nsenter", f"--target={pid}", "--mount", "--net", "--ipc", "--uts",
         "env", f"--chdir={os.getcwd()}",
         f"PATH={STATE}/bin:{os.environ['PATH']}",
         f"KUBECONFIG={STATE}/admin.kubeconfig",
         f"KUBECACHEDIR={STATE}/kubectl-cache",
         f"CLUSTER_STATE={STATE}",
         f"CLUSTER_NODE={'' if config['control_plane_only'] else NODE_NAME}",
         f"CLUSTER_DEBIAN_DRIVER={config['debian_driver']}",
         "CONTAINERD_NAMESPACE=k8s.io",
         *words],
        close_fds=False,
    )  # fmt: skip
    forward_signals(child)
    sys.exit(exit_status(child))


def require_inside() -> None:
    """Keep the internal subcommands from ever acting on the machine's own namespaces."""
    outside = settings()["outside"]
    if any(os.readlink(f"/proc/self/ns/{kind}") == value for kind, value in outside.items()):
        raise Failure("this subcommand is internal")
