"""Parses the `version: v1` configuration file of NVIDIA's device plugin."""

import re
from collections.abc import Callable, Iterator
from posixpath import normpath

from msgspec import Struct

from plugin.config.document import Node, plain_characters, read_document
from plugin.model.errors import PluginError

MIG_STRATEGIES = ("none", "single", "mixed")
LIST_STRATEGIES = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")
ID_STRATEGIES = ("uuid", "index")
SHARING_POLICIES = ("distributed", "packed")
DISCOVERY_STRATEGIES = ("auto", "nvml")
VENDOR_PREFIX = "nvidia.com/"
MAX_REPLICAS = 1024


class Replication(Struct, frozen=True):
    """The `sharing.timeSlicing` section: how many replicas of each resource to advertise."""

    replicas: dict[str, int] = {}
    """The number of replicas, by resource name."""
    rename: bool = False
    one_per_container: bool = False


class PluginFile(Struct, frozen=True):
    """The parsed configuration file of the device plugin."""

    values: dict[str, object] = {}
    """The values that the file sets, by field of `Settings`."""
    ignored: tuple[str, ...] = ()
    """Warnings about keys with no effect. They are no error, since NVIDIA's plugin ignores them."""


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
    """Reads the file's sections, and collects a warning for each key that has no effect."""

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
        entries = self._section(node, "resources", "renameByDefault", "failRequestsGreaterThanOne")
        items = entries["resources"].items() if "resources" in entries else []
        replicas: dict[str, int] = {}
        for item in items:
            resource = self._section(item, "name", "replicas")
            if len(resource) < 2:
                item.fail("give both `name` and `replicas`")
            given = plain_characters(resource["name"].text())
            name = VENDOR_PREFIX + given.removeprefix(VENDOR_PREFIX)
            if name in replicas:
                resource["name"].fail(f"{name} is listed twice; keep one")
            if not re.fullmatch(r"gpu|mig-[a-z0-9.-]+", name.removeprefix(VENDOR_PREFIX)):
                self.ignored.append(
                    f"{resource['name'].place}: {name!r} is never shared; name nvidia.com/gpu, or "
                    "one such as nvidia.com/mig-1g.10gb"
                )
            replicas[name] = resource["replicas"].integer(2, MAX_REPLICAS)

        def is_on(key: str) -> bool:
            return key in entries and entries[key].boolean()

        return Replication(replicas, is_on("renameByDefault"), is_on("failRequestsGreaterThanOne"))

    def _section(self, node: Node | None, *known: str) -> dict[str, Node]:
        """The known entries that have a value. Keys ignore letter case, as they do in Go."""
        if node is None:
            return {}
        spelling = {key.lower(): key for key in known}
        entries = {}
        for key, value in node.mapping().items():
            if key.lower() not in spelling:
                self.ignored.append(f"{value.place}: {key!r} has no effect; is it misspelt?")
            elif not value.is_null and not value.is_blank:
                entries[spelling[key.lower()]] = value
        return entries
