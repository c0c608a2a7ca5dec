"""An old import path. The code has moved to `plugin.deviceplugin.responses`."""

from plugin.compat import old_names

__getattr__ = old_names(__name__)
