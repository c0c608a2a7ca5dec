"""Frees the memory that NVML takes and does not use.

Its start clears 14 MiB of tables with room for every possible GPU (measured on driver 550). For
eight workers that would be more than all the rest of the plugin.
"""

import ctypes
import itertools
import mmap
import os

from plugin.host.nvml.libc import discard_pages

_BLOCK = max(mmap.PAGESIZE, 1 << 16)


def release_zero_pages(library: str) -> None:
    """Free the all-zero pages of the library's uninitialised data. They still read as zeros."""
    if len(os.listdir("/proc/self/task")) > 1:
        return  # Another thread could write to a page between our check of it and its release.
    zeros = bytes(_BLOCK)
    blocks = _uninitialised_data(library)[:-1]  # The last may be a partial one.
    for is_zero, run in itertools.groupby(blocks, lambda a: ctypes.string_at(a, _BLOCK) == zeros):
        if is_zero:
            addresses = list(run)
            discard_pages(addresses[0], len(addresses) * _BLOCK)


def _uninitialised_data(library: str) -> range:
    """The anonymous mapping that directly follows the library's own, block by block."""
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.rstrip(b"\n").split(maxsplit=5) for line in maps]
    path = os.fsencode(os.path.realpath(library))
    for before, row in itertools.pairwise(rows):
        start, end = row[0].split(b"-")
        follows = before[5:] == [path] and before[0].endswith(b"-" + start)
        if follows and row[1] == b"rw-p" and not row[5:]:
            return range(int(start, 16), int(end, 16), _BLOCK)
    return range(0)
