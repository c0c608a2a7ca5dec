"""Keeps the Python names of earlier releases importable. New code does not use them.

A module that has lost such a name sets `__getattr__ = old_names(__name__)`. Some modules
consist of nothing else.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def _now_in(module: str, *names: str, **renamed: str) -> dict[str, tuple[str, str]]:
    new_names = {name: name for name in names} | renamed
    return {old: (f"plugin.{module}", new) for old, new in new_names.items()}


_MOVED = {
    "plugin.claims.allotment": _now_in(
        "deviceplugin.responses",
        "VENDOR",
        Allotment="ContainerResponse",
        Allotments="ResponseBuilder",
    ),
    "plugin.claims.mps": _now_in("claims.steps.mps_pods", KEEPER="SUPERVISOR"),
    "plugin.claims.plan": _now_in("claims.plan", Grant="PlannedDevice")
    | _now_in("compat.stored_types", "Plan", "salvage_plan"),
    "plugin.host.state": _now_in("state.folder", "FORMAT_VERSION", "RecordFolder"),
    "plugin.inventory.resources": _now_in("deviceplugin.resources", "Unit", "vfio_resource")
    | _now_in("compat.inventory", "build_resources"),
    "plugin.inventory.snapshot": _now_in("compat.inventory", "Gpu"),
    "plugin.kube.slices": _now_in("dra.slices", "Features")
    | _now_in("compat.inventory", "build_slices", "slice_name"),
    "plugin.kubelet.device_plugin": _now_in("deviceplugin.service", "OPTIONS", "SERVICE"),
    "plugin.model.changes": _now_in("claims.steps.vfio", "Move")
    | _now_in(
        "compat.stored_types", "Change", "MigMode", "MpsDaemon", "Partition", "Setting", "Switch"
    ),
    "plugin.model.claim": _now_in("model.claim_ref", "is_safe_uid"),
    "plugin.model.xids": _now_in("compat.stored_types", "Verdict"),
    "plugin.model.document": _now_in("config.document", "Node", "read_document", "read_documents"),
    "plugin.model.plugin_config": _now_in(
        "config.plugin_config", "PluginFile", "Replication", "parse_plugin_config"
    ),
    "plugin.model.roles": _now_in(
        "config.node_config",
        *("Identity", "NodeConfig", "Rule", "Selector", "parse_node_config", "parse_shares"),
    ),
    "plugin.model.settings": _now_in("config.settings", "Settings"),
}


def old_names(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`. It imports on first use, so the old names cost a start nothing."""

    def lookup(name: str) -> Any:
        if name not in _MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, new_name = _MOVED[module][name]
        return getattr(import_module(home), new_name)

    return lookup
