"""The CDI specs by which the Go driver mounts the metadata files of the claims that it prepared."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from plugin.model import DRIVER_NAME

_PREFIX = f"{DRIVER_NAME}_metadata_"


class GoMetadataSpecs:
    """An adopted claim keeps these, one for each request, until it is unprepared."""

    def __init__(self, cdi_dir: Path, metadata_dir: Path) -> None:
        self._cdi_dir = cdi_dir
        self._metadata_dir = metadata_dir
        self._by_uid: dict[str, list[Path]] = {}
        for path in cdi_dir.glob(f"{_PREFIX}*_*.json"):
            uid = path.name.removeprefix(_PREFIX).partition("_")[0]
            self._by_uid.setdefault(uid, []).append(path)

    def cdi_ids(self, uid: str, request: str) -> list[str]:
        """The id of a request's metadata file, which the checkpoint leaves out."""
        found = (self._cdi_dir / f"{_PREFIX}{uid}_{request}.json").exists()
        return [f"{DRIVER_NAME}/metadata={uid}_{request}"] if found else []

    def remove(self, uid: str) -> None:
        """Delete a claim's specs, and the files that they mount."""
        for spec in self._by_uid.pop(uid, ()):
            with suppress(OSError, LookupError, TypeError, msgspec.DecodeError):
                edits = msgspec.json.decode(spec.read_bytes())["devices"][0]["containerEdits"]
                folder = Path(os.path.normpath(edits["mounts"][0]["hostPath"])).parent.parent
                if folder.parent == self._metadata_dir:
                    shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                spec.unlink()
