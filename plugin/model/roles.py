"""A GPU's role: which API serves it, and in which forms."""

from msgspec import Struct

from plugin.compat import old_names

__getattr__ = old_names(__name__)

PASSTHROUGH_MODES = ("prebound", "on-demand", "never")
DRA, DEVICE_PLUGIN = APIS = ("dra", "device-plugin")


class Role(Struct, frozen=True, omit_defaults=True):
    """The keys of an entry in the node configuration, as they apply to one GPU."""

    exclude: bool = False
    passthrough: str = "prebound"
    api: str = DRA
    mig: str = "static"
    shares: str = "disabled"
    """Or `memory`, `unlimited`, or a number."""

    @property
    def is_shared(self) -> bool:
        return self.shares != "disabled"

    def is_served_by(self, api: str) -> bool:
        return self.api == api and not self.exclude
