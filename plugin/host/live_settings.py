"""The settings as they are now, with the device plugin's configuration file applied."""

from plugin.host.config_file import ConfigFile
from plugin.model.plugin_config import PluginFile, parse_plugin_config
from plugin.model.settings import Settings
from plugin.runtime.status import Problem, Status


class LiveSettings:
    def __init__(self, settings: Settings, status: Status) -> None:
        self._base = self.current = settings
        self._status = status
        path = settings.config_file
        self._file = ConfigFile(path, parse_plugin_config) if path else None
        self._applied: PluginFile | None = None
        self.reload()

    @property
    def is_known(self) -> bool:
        """False until a file that we were told to use has been good once."""
        return self._file is None or self._applied is not None

    def watched_paths(self) -> list[str]:
        return [str(self._file.path)] if self._file else []

    def reload(self) -> None:
        if self._file is None:
            return
        if (content := self._file.current()) and content != self._applied:
            self.current, self._applied = self._base.under(content), content
        ignored = (Problem("ConfigKeyIgnored", text) for text in (content or PluginFile()).ignored)
        self._status.report("config-file", *filter(None, [self._file.problem]), *ignored)
