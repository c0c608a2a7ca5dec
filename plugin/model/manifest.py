"""Finds our opaque configuration in a manifest, and checks it as prepare would."""

from collections.abc import Iterator

from plugin.model import DRIVER_NAME
from plugin.model.errors import PluginError
from plugin.model.opaque import decode_config

CONFIG_PATHS = {
    "ResourceClaim": "spec.devices.config",
    "ResourceClaimTemplate": "spec.spec.devices.config",
    "DeviceClass": "spec.config",
}


def config_errors(manifest: object) -> Iterator[str]:
    """Yield an error for each bad entry. The API server checks the rest of the manifest."""
    if (path := CONFIG_PATHS.get(str(_at(manifest, "kind")))) is None:
        return
    entries = _at(manifest, path)
    if not isinstance(entries, list):
        return
    for index, entry in enumerate(entries):
        if _at(entry, "opaque.driver") == DRIVER_NAME:
            try:
                decode_config(_at(entry, "opaque.parameters"), f"{path}[{index}]")
            except PluginError as error:
                yield str(error)


def _at(value: object, path: str) -> object:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
