"""Writes and removes files atomically, so that a reader never sees half of one."""

import os
from contextlib import suppress
from pathlib import Path

_UNFINISHED = ".gpu-dra-tmp"  # Runtimes read only *.json and *.yaml.


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, sync: bool = False) -> None:
    """Replace a file, creating its folder if need be. With `sync`, it outlives a power cut.

    Writers of one path must take turns, because they share its temporary name.
    """
    temporary = f"{path}{_UNFINISHED}"
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    try:
        descriptor = os.open(temporary, flags, mode)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        if sync:
            _sync_folder(path.parent.parent)
        descriptor = os.open(temporary, flags, mode)
    try:
        try:  # With no file object, whose own system calls would double a claim's.
            os.fchmod(descriptor, mode)  # Whatever the umask.
            while data:
                data = data[os.write(descriptor, data) :]
            if sync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
        os.replace(temporary, path)
    except OSError:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if sync:
        _sync_folder(path.parent)


def ensure_content(path: Path, data: bytes, *, mode: int = 0o644) -> bool:
    """Write the file unless it is right already, and return whether it was written."""
    with suppress(OSError):
        if path.read_bytes() == data:
            return False
    write_atomically(path, data, mode=mode)
    return True


def remove(path: Path) -> None:
    """Delete a file if there is one. A read-only disk refuses even when there is none."""
    try:
        path.unlink()
    except OSError as error:
        if not isinstance(error, FileNotFoundError) and os.path.lexists(path):
            raise


def remove_unfinished(folder: Path) -> None:
    """Delete what a killed writer left behind."""
    for path in folder.glob(f"*{_UNFINISHED}"):
        with suppress(OSError):
            path.unlink()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
