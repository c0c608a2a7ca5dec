"""The `version: v1` configuration file of NVIDIA's device plugin."""

import re
from collections.abc import Callable, Iterator
from posixpath import normpath

from msgspec import Struct

from plugin.model.document import Node, read_document
from plugin.model.errors import PluginError

MIG_STRATEGIES = ("none", "single", "mixed")
LIST_STRATEGIES = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")
ID_STRATEGIES = ("uuid", "index")
SHARING_POLICIES = ("distributed", "packed")
DISCOVERY_STRATEGIES = ("auto", "nvml")
VENDOR_PREFIX = "nvidia.com/"
MAX_REPLICAS = 1024


class Replication(Struct, frozen=True):
    replicas: dict[str, int] = {}
    """By resource name."""
    rename: bool = False
    one_per_container: bool = False


class PluginFile(Struct, frozen=True):
    values: dict[str, object] = {}
    """By field of `Settings`."""
    ignored: tuple[str, ...] = ()
    """NVIDIA's plugin passes over keys that it does not know, so its files may have some."""


def _path(node: Node) -> str:
    if not node.text().startswith("/"):
        node.fail(f"{node.text()!r} is not an absolute path")
    return normpath(node.text())


def _strategies(node: Node) -> tuple[str, ...]:
    if not node.items():
        node.fail(f"give one or more of {', '.join(LIST_STRATEGIES)}")
    return tuple(item.choice(LIST_STRATEGIES) for item in node.items())


_FLAGS: dict[str, tuple[str, Callable[[Node], object]]] = {
    "migStrategy": ("mig_strategy", lambda node: node.choice(MIG_STRATEGIES)),
    "failOnInitError": ("fail_on_init_error", Node.boolean),
    "nvidiaDriverRoot": ("nvidia_driver_root", _path),
    "nvidiaDevRoot": ("nvidia_dev_root", _path),
    "gdrcopyEnabled": ("gdrcopy_enabled", Node.boolean),
    "gdsEnabled": ("gds_enabled", Node.boolean),
    "mofedEnabled": ("mofed_enabled", Node.boolean),
}
_PLUGIN_FLAGS: dict[str, tuple[str, Callable[[Node], object]]] = {
    "containerDriverRoot": ("container_driver_root", _path),
    "passDeviceSpecs": ("pass_device_specs", Node.boolean),
    "deviceListStrategy": ("device_list_strategy", _strategies),
    "deviceIDStrategy": ("device_id_strategy", lambda node: node.choice(ID_STRATEGIES)),
    "sharedDevicesAllocationPolicy": (
        "shared_devices_allocation_policy",
        lambda node: node.choice(SHARING_POLICIES),
    ),
    "cdiAnnotationPrefix": ("cdi_annotation_prefix", Node.text),
    "nvidiaCTKPath": ("nvidia_cdi_hook_path", _path),
}


def parse_plugin_config(data: bytes, source: str) -> PluginFile:
    root = read_document(data, source)
    if root is None:
        raise PluginError(f"{source}: the file is empty; write `version: v1` to set nothing")
    reader = _Reader()
    return PluginFile(dict(reader.values(root)), tuple(reader.ignored))


class _Reader:
    def __init__(self) -> None:
        self.ignored: list[str] = []

    def values(self, root: Node) -> Iterator[tuple[str, object]]:
        top = self._section(root, "version", "flags", "sharing", "imex")
        if "version" in top:
            top["version"].choice(["v1"])
        imex = self._section(top.get("imex"), "channelIDs", "required")
        if "channelIDs" in imex and imex["channelIDs"].items():
            imex["channelIDs"].fail("IMEX channels are not supported; remove `imex.channelIDs`")

        others = ("plugin", "gfd", "mpsRoot", "deviceDiscoveryStrategy")
        flags = self._section(top.get("flags"), *_FLAGS, *others)
        if "deviceDiscoveryStrategy" in flags:
            flags["deviceDiscoveryStrategy"].choice(DISCOVERY_STRATEGIES)
        plugin = self._section(flags.get("plugin"), *_PLUGIN_FLAGS)
        for table, entries in ((_FLAGS, flags), (_PLUGIN_FLAGS, plugin)):
            for key, (field, read) in table.items():
                if key in entries:
                    yield field, read(entries[key])

        sharing = self._section(top.get("sharing"), "timeSlicing", "mps")
        if "mps" in sharing and sharing["mps"].mapping():
            sharing["mps"].fail("`sharing.mps` is not supported; use timeSlicing, or MPS with DRA")
        if "timeSlicing" in sharing:
            yield "replication", self._replication(sharing["timeSlicing"])

    def _replication(self, node: Node) -> Replication:
        switches = ("renameByDefault", "failRequestsGreaterThanOne")
        entries = self._section(node, "resources", *switches)
        replicas: dict[str, int] = {}
        for item in entries["resources"].items() if "resources" in entries else []:
            resource = self._section(item, "name", "replicas")
            if len(resource) < 2:
                item.fail("give both `name` and `replicas`")
            name = VENDOR_PREFIX + resource["name"].text().removeprefix(VENDOR_PREFIX)
            if name in replicas:
                resource["name"].fail(f"{name} is listed twice; keep one")
            if not re.fullmatch(r"gpu|mig-[a-z0-9.-]+", name.removeprefix(VENDOR_PREFIX)):
                self.ignored.append(
                    f"{resource['name'].place}: {name!r} is never shared; name nvidia.com/gpu, or "
                    "one such as nvidia.com/mig-1g.10gb"
                )
            replicas[name] = resource["replicas"].integer(2, MAX_REPLICAS)
        return Replication(
            replicas, *(key in entries and entries[key].boolean() for key in switches)
        )

    def _section(self, node: Node | None, *known: str) -> dict[str, Node]:
        """The known entries that have a value. Keys ignore letter case, as they do in Go."""
        spelling, entries = {key.lower(): key for key in known}, {}
        for key, value in (node.mapping() if node else {}).items():
            if key.lower() not in spelling:
                self.ignored.append(f"{value.place}: {key!r} has no effect; is it misspelt?")
            elif not value.is_null and not value.is_blank:
                entries[spelling[key.lower()]] = value
        return entries
