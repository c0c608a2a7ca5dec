"""A folder of small, versioned, checksummed records."""

import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from cdi.files import remove, remove_unfinished, write_atomically
from plugin.model.errors import PluginError
from plugin.runtime.status import Problem

FORMAT_VERSION = 1
"""Rises only for a change that an older reader would misread. New fields need no new version."""

T = TypeVar("T")
V = TypeVar("V")


class _Envelope(msgspec.Struct):
    """What is around every record in its file."""

    version: int
    crc32: int
    record: msgspec.Raw  # The checksum covers these bytes as stored, whichever release wrote them.


class RecordFolder(Generic[T]):
    """Records of one type, each in a file that is named after its key and replaced atomically."""

    def __init__(self, path: Path, kind: type[T], *, sync: bool) -> None:
        self._path = path
        self._decoder = msgspec.json.Decoder(kind)
        self._sync = sync

    def load(self) -> tuple[dict[str, T], list[str]]:
        """The records by key, and the keys of damaged files, which are set aside."""
        return self.load_as(lambda record: record)

    def load_as(self, convert: Callable[[T], V]) -> tuple[dict[str, V], list[str]]:
        """Like `load`, with each record converted. One that cannot be counts as damaged."""
        remove_unfinished(self._path)
        records, damaged = {}, []
        for path in sorted(self._path.glob("*.json")):
            try:
                records[path.stem] = convert(self._decode(path.read_bytes()))
            except (OSError, ValueError, RecursionError, msgspec.DecodeError):
                damaged.append(path.stem)
                with suppress(OSError):
                    path.rename(f"{path}.{int(time.time())}.damaged")
        return records, damaged

    def damaged(self) -> set[str]:
        """The keys of the files that were set aside, now or earlier."""
        return {path.name.rpartition(".json.")[0] for path in self._path.glob("*.damaged")}

    def problems(self) -> list[Problem]:
        return [
            Problem("StateDamaged", f"{path} was unreadable and is set aside; delete it once seen")
            for path in sorted(self._path.glob("*.damaged"))
        ]

    def save(self, key: str, record: T) -> None:
        body = msgspec.json.encode(record)
        data = msgspec.json.encode(_Envelope(FORMAT_VERSION, zlib.crc32(body), msgspec.Raw(body)))
        path = self._path / f"{key}.json"
        try:
            write_atomically(path, data, mode=0o600, sync=self._sync)
        except OSError as error:
            raise PluginError(f"cannot write {path}: {error.strerror}; check the disk") from error

    def delete(self, key: str) -> None:
        path = self._path / f"{key}.json"
        try:
            remove(path)
        except OSError as error:
            raise PluginError(f"cannot delete {path}: {error.strerror}; check the disk") from error

    def _decode(self, data: bytes) -> T:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.version > FORMAT_VERSION or envelope.crc32 != zlib.crc32(envelope.record):
            raise ValueError("a newer format, or a wrong checksum")
        return self._decoder.decode(envelope.record)
