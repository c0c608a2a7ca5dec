"""Defines the flags of the daemon and the webhook, with NVIDIA's names and defaults."""

import re
from pathlib import Path
from typing import Any

from plugin.cli.gates import parse_gates
from plugin.cli.parsing import (
    Flag,
    boolean,
    host_path,
    integer,
    local_path,
    number,
    one_of,
    seconds,
)
from plugin.config import plugin_config
from plugin.config.node_config import parse_shares
from plugin.config.settings import KUBELET_SOCKET
from plugin.model.roles import APIS, PASSTHROUGH_MODES
from plugin.model.xids import Action


def _node_name(text: str) -> str:
    if text and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise ValueError("expected the name of a Node: lower-case letters, digits, - and .")
    return text


def _folder(text: str) -> Path:
    return Path(local_path(text))


def _file(text: str) -> Path | None:
    return _folder(text) if text else None


def _driver_root(text: str) -> str:
    if text == "auto":
        return text
    return host_path(text) or "/"


def _seconds_or_zero(text: str) -> float:
    if number(text.removesuffix("s")) == 0:
        return 0.0
    return seconds(text)


def _search_path(text: str) -> tuple[str, ...]:
    return tuple(map(host_path, filter(None, text.split(":"))))


def _port(text: str) -> int:
    if not -1 <= (port := integer(text)) <= 65535:
        raise ValueError("expected a port")
    return port


def _endpoint(text: str) -> tuple[str, int] | None:
    if not text:
        return None
    host, colon, port = text.rpartition(":")
    if not (colon and re.fullmatch("[0-9]+", port)):
        raise ValueError("expected an address such as :8080 or 127.0.0.1:8080")
    return host.strip("[]"), _port(port)


def _url_path(text: str) -> str:
    return f"/{text.lstrip('/')}"


def _words(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _list_strategies(text: str) -> tuple[str, ...]:
    return tuple(map(one_of(plugin_config.LIST_STRATEGIES), _words(text) or [""]))


def _no_imex(text: str) -> str:
    if text:
        raise ValueError("IMEX channels are not supported; remove the setting")
    return text


def xid_list(text: str) -> tuple[int, ...]:
    """Parse a list of XIDs. As in NVIDIA's plugins, a word that is not a number is ignored."""
    return tuple(int(word) for word in _words(text) if re.fullmatch("[0-9]{1,9}", word))


def _xid_actions(text: str) -> dict[int, Action]:
    pairs = (map(str.strip, word.partition("=")) for word in _words(text))
    return {integer(xid): Action(one_of(list(Action))(action)) for xid, _, action in pairs}


LOGGING = (
    Flag("v", "0", "log verbosity; 6 and above add debug lines", integer),
    Flag("logging-format", "text", "text or json", one_of(("text", "json"))),
)

SERVE = (
    Flag("node-name", "", "the name of this Node; required", _node_name),
    Flag("node-config", "", "a file that gives GPUs their roles", _file),
    Flag("feature-gates", "", "a list such as A=true,B=false", parse_gates),
    Flag("passthrough", "prebound", "prebound, on-demand or never", one_of(PASSTHROUGH_MODES)),
    Flag(
        "api",
        "dra",
        "dra or device-plugin, for GPUs with no `api` role",
        one_of(APIS),
        variables=("GPU_API",),
    ),
    Flag(
        "consumable-shares",
        "disabled",
        "lets claims share a GPU: a number of shares, memory or unlimited",
        parse_shares,
    ),
    Flag("xid-actions", "", "overrides the XID table, such as 63=reset,109=ignore", _xid_actions),
    Flag("additional-xids-to-ignore", "", "a list such as 74,109", xid_list),
    Flag("image-name", "", "our image, for MPS pods; if unset, MPS daemons are plain processes"),
    Flag("namespace", "default", "the namespace for MPS pods"),
    Flag("image-pull-policy", "", "for MPS pods"),
    Flag("image-pull-secrets", "", "for MPS pods", _words),
    Flag("service-account-name", "", "for MPS pods"),
    Flag("kubeconfig", "", "API credentials; by default, the pod's service account"),
    Flag("kube-api-qps", "0", "API requests per second; 0 for no limit", number),
    Flag("kube-api-burst", "10", "API requests in a burst, if they are limited", integer),
    Flag(
        "kubelet-registrar-directory-path",
        "/var/lib/kubelet/plugins_registry",
        "where the kubelet looks for plugins",
        _folder,
    ),
    Flag(
        "kubelet-plugins-directory-path",
        "/var/lib/kubelet/plugins",
        "holds our socket and state; must be the same path on the host",
        _folder,
    ),
    Flag("cdi-root", "/etc/cdi", "where CDI specs are written", _folder),
    Flag(
        "nvidia-driver-root",
        "/",
        "the driver's root as the host sees it, or auto",
        _driver_root,
        aliases=("host_driver-root",),
        variables=("NVIDIA_DRIVER_ROOT", "HOST_DRIVER_ROOT"),
    ),
    Flag(
        "container-driver-root",
        "/driver-root",
        "where that root is mounted for us, if it is",
        local_path,
        variables=("DRIVER_ROOT_CTR_PATH",),
    ),
    Flag("nvidia-dev-root", "", "the host folder with the driver's dev; found if unset", host_path),
    Flag(
        "driver-library-path",
        "",
        "more folders under the driver's root to search, joined by colons",
        _search_path,
    ),
    Flag("nvidia-cdi-hook-path", "", "nvidia-cdi-hook on the host; found if unset", host_path),
    Flag("host-root", "/host-root", "where the host's / is mounted for us, if it is", local_path),
    Flag("host-prefix", "/", "where the container runtime sees --host-root", host_path),
    Flag("sysfs-root", "/sys", "where sysfs is mounted", _folder),
    Flag("http-endpoint", "", "serves /readyz and metrics, such as :8080; off if unset", _endpoint),
    Flag("metrics-path", "/metrics", "the path of the metrics", _url_path),
    Flag("healthcheck-port", "-1", "the gRPC liveness probe's port; -1 for none, 0 for any", _port),
    Flag("rescan-interval", "4", "seconds between scans of the host, besides events", seconds),
    Flag(
        "idle-check-interval",
        "60",
        "seconds between NVML's checks of a GPU, or more if it is slow to open; 0 for none",
        _seconds_or_zero,
    ),
    Flag("nvml-timeout", "20", "seconds after which an NVML call counts as hung", seconds),
    Flag("rebind-timeout", "20", "seconds after which a bind or unbind counts as hung", seconds),
)

DEVICE_PLUGIN = (
    Flag("config-file", "", "a `version: v1` file, which flags and variables beat", _file),
    Flag("kubelet-socket", KUBELET_SOCKET, "where to register; an empty flag for nowhere", _file),
    Flag(
        "pod-resources-socket",
        "/var/lib/kubelet/pod-resources/kubelet.sock",
        "where the kubelet tells which pods have which devices",
        _folder,
    ),
    Flag("mig-strategy", "none", "none, single or mixed", one_of(plugin_config.MIG_STRATEGIES)),
    Flag("pass-device-specs", "false", "also name device files to the kubelet", boolean),
    Flag(
        "device-list-strategy",
        "envvar",
        "one or more of envvar, volume-mounts, cdi-annotations and cdi-cri",
        _list_strategies,
        repeats=True,
    ),
    Flag("device-id-strategy", "uuid", "uuid or index", one_of(plugin_config.ID_STRATEGIES)),
    Flag(
        "shared-devices-allocation-policy",
        "distributed",
        "distributed or packed",
        one_of(plugin_config.SHARING_POLICIES),
    ),
    Flag("cdi-annotation-prefix", "cdi.k8s.io/", "for the cdi-annotations strategy"),
    Flag("cdi-disable-hooks", "", "hooks to leave out of specs, or all", _words, repeats=True),
    Flag("gdrcopy-enabled", "false", "give containers GDRCopy's device", boolean),
    Flag("gds-enabled", "false", "give containers the devices of GPUDirect Storage", boolean),
    Flag("mofed-enabled", "false", "give containers the InfiniBand devices", boolean),
)

FAIL_ON_INIT_ERROR = Flag(
    "fail-on-init-error", "true", "exit if there is no driver at start", boolean
)

NVIDIA_SPELLINGS: dict[str, dict[str, Any]] = {
    "api": {"default": "device-plugin", "parse": one_of(["device-plugin"])},
    "cdi-root": {"default": "/var/run/cdi"},
    "host-root": {"default": "/host"},
    "nvidia-driver-root": {"aliases": ("driver-root",)},
    "nvidia-dev-root": {"aliases": ("dev-root",)},
    "container-driver-root": {
        "aliases": ("driver-root-ctr-path",),
        "variables": ("DRIVER_ROOT_CTR_PATH", "CONTAINER_DRIVER_ROOT"),
    },
    "nvidia-cdi-hook-path": {
        "aliases": ("nvidia-ctk-path",),
        "variables": ("NVIDIA_CDI_HOOK_PATH", "NVIDIA_CTK_PATH"),
    },
}
"""How `nvidia-device-plugin` differs in the flags that it shares with `gpu-dra serve`."""

WEBHOOK = (
    Flag("tls-cert-file", "", "the serving certificate; required", _file),
    Flag("tls-private-key-file", "", "its key; required", _file),
    Flag("port", "8443", "the port to serve HTTPS on", lambda text: max(_port(text), 0)),
)

_NO_EFFECT = "accepted for the sake of NVIDIA's plugins; has no effect"

INERT = (
    *(
        Flag(name, "", _NO_EFFECT)
        for name in (
            "log-flush-frequency",
            "log-json-info-buffer-size",
            "log-text-info-buffer-size",
            "vmodule",
        )
    ),
    Flag("log-json-split-stream", "false", _NO_EFFECT, boolean),
    Flag("log-text-split-stream", "false", _NO_EFFECT, boolean),
)

DEVICE_PLUGIN_INERT = (
    Flag("cdi-feature-flags", "", _NO_EFFECT, repeats=True),
    Flag(
        "device-discovery-strategy", "auto", _NO_EFFECT, one_of(plugin_config.DISCOVERY_STRATEGIES)
    ),
    Flag("imex-channel-ids", "", _NO_EFFECT, _no_imex),
    Flag("imex-required", "false", _NO_EFFECT, boolean),
    Flag("mps-root", "", _NO_EFFECT),
)
