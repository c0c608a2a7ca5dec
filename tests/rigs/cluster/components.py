"""Starting and stopping the components. All of this runs inside the namespaces."""

import json
import signal
import ssl
import subprocess
import urllib.request
from collections.abc import Callable

from .layout import API_IP, NODE_NAME, PKI, STATE, settings
from .processes import end, live_pid, remember
from .shell import Failure, sh, wait_for


def api(path: str) -> str:
    """GET from the API server as admin; empty unless it answers with success."""
    context = ssl.create_default_context(cafile=PKI / "ca.crt")
    context.load_cert_chain(PKI / "admin.crt", PKI / "admin.key")
    return get(f"https://{API_IP}{path}", context)


def get(url: str, context: ssl.SSLContext | None = None) -> str:
    context = context or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        with urllib.request.build_opener(*handlers).open(url, timeout=5) as response:
            return str(response.read(), "utf-8")
    except OSError:
        return ""


def node_is_schedulable() -> bool:
    node = json.loads(api(f"/api/v1/nodes/{NODE_NAME}") or "{}")
    conditions = node.get("status", {}).get("conditions", [])
    ready = any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)
    return ready and not node["spec"].get("taints")


READY: dict[str, Callable[[], object]] = {
    "etcd": lambda: get("http://127.0.0.1:2379/health"),
    "apiserver": lambda: api("/readyz"),
    "controller-manager": lambda: (
        api("/api/v1/namespaces/default/serviceaccounts/default")
        and api("/api/v1/namespaces/default/configmaps/kube-root-ca.crt")
    ),
    "scheduler": lambda: True,
    "containerd": lambda: not subprocess.run(["ctr", "version"], capture_output=True).returncode,
    "kubelet": lambda: get("http://127.0.0.1:10248/healthz"),
}


def launch(name: str) -> None:
    command = settings()["commands"].get(name)
    if not command:
        raise Failure(f"this cluster has no {name}")
    if live_pid(name):
        return
    with open(STATE / f"logs/{name}.log", "a") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/",
            env={"PATH": f"{STATE}/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, start_new_session=True,
        )  # fmt: skip
    remember(name, process.pid)


def wait_until(name: str, check: Callable[[], object]) -> None:
    """Wait for a check to pass, giving up at once if the component exits."""

    def passed() -> object:
        if not live_pid(name):
            lines = (STATE / f"logs/{name}.log").read_text(errors="replace").splitlines()
            raise Failure(f"{name} exited; its log ends with:\n" + "\n".join(lines[-8:]))
        return check()

    wait_for(f"{name} (see {STATE}/logs/{name}.log)", passed)


def start(*names: str) -> None:
    for name in names:
        launch(name)
    for name in names:
        wait_until(name, READY[name])


def stop(name: str) -> None:
    try:
        end(name, signal.SIGTERM, 5)
    except Failure:
        end(name, signal.SIGKILL, 30)


def boot() -> None:
    config = settings()
    start("etcd")
    start("apiserver")
    launch("controller-manager")
    launch("scheduler")
    if not config["control_plane_only"]:
        start("containerd")
        for image in config["images"]:
            sh("ctr", "images", "import", image)
        start("kubelet")
        wait_until("kubelet", node_is_schedulable)
    for name in config["commands"]:
        wait_until(name, READY[name])
