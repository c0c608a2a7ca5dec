"""The settings as they are now, with the device plugin's configuration file applied."""

from collections.abc import Callable

from plugin.config.plugin_config import PluginFile, parse_plugin_config
from plugin.config.settings import Settings
from plugin.config.watched_file import WatchedFile
from plugin.runtime.status import Problem, Status
from plugin.runtime.watchdog import Watchdog


class LiveSettings:
    """Keeps `current` in step with `--config-file`."""

    def __init__(
        self, settings: Settings, status: Status, watchdog: Watchdog, on_change: Callable[[], None]
    ) -> None:
        self._flags = settings
        self._status = status
        self._on_change = on_change
        self.current = settings
        self.file: WatchedFile[PluginFile] | None = None
        if path := settings.config_file:
            self.file = WatchedFile(path, parse_plugin_config, watchdog, self._apply)
        self.is_known = self.file is None
        """False until the file, if there is one, has been good once."""

    def _apply(self) -> None:
        assert self.file
        content = self.file.content
        problems = [content.problem] if content.problem else []
        if content.value:
            self.current = self._flags.under(content.value)
            self.is_known = True
            problems += (Problem("ConfigKeyIgnored", text) for text in content.value.ignored)
        self._status.report("config-file", *problems)
        self._on_change()
