"""A configuration file that may change, break or vanish while we run."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from plugin.model.document import MAX_BYTES
from plugin.model.errors import PluginError
from plugin.runtime.status import Problem

T = TypeVar("T")


class ConfigFile(Generic[T]):
    def __init__(self, path: Path, parse: Callable[[bytes, str], T]) -> None:
        self.path = path
        self._parse = parse
        self._data: bytes | None = None
        self._value: T | None = None
        self.problem: Problem | None = None

    def current(self) -> T | None:
        """The last good content, or None if there has been none. See `problem` for the rest."""
        try:
            with self.path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            message = f"cannot read {self.path}: {error.strerror}; put it back"
            self._data, self.problem = None, Problem("ConfigMissing", message, blocking=True)
            return self._value
        if data != self._data:
            self._data = data
            try:
                self._value, self.problem = self._parse(data, str(self.path)), None
            except PluginError as error:
                self.problem = Problem("ConfigInvalid", str(error), blocking=True)
        return self._value
