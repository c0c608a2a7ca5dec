"""Reads the driver's errors from the kernel's log, which covers every GPU without opening any."""

import errno
import os
import re
import select
import time
from collections.abc import Iterator
from typing import NamedTuple

from plugin.model.gpu import parse_address

# Only the kernel itself logs with facility 0, and so with a priority under 8. Messages are matched
# from their start, because a process's name comes later in them.
_RECORD = re.compile(r"[0-7],(\d{1,20}),[^;]*;NVRM: (.*)")
_XID = re.compile(
    r"Xid \((?:PCI:)?([0-9a-fA-F:]+)[^)]*\): (\d{1,9})\b"
    r"(?:.*GPU recovery action changed from .* to (0x[0-9a-f]+) )?"
)
_FELL_OFF = re.compile(r"GPU (?:at )?(?:PCI:)?([0-9a-fA-F:]+)\S* (?:GPU )?has fallen off the bus")
# The kernel writes this one's line breaks as \x0a.
_FELL_OFF_AT_PROBE = re.compile(r"The NVIDIA GPU ([0-9a-fA-F:]+)\.\d.* fallen off the bus")
# The driver begins its errors about one GPU in these ways. Its notices begin "GPU at" or otherwise.
_COMPLAINT = re.compile(r"(?:GPU ([0-9a-fA-F:]+)\.\d: |Device start failed for ([0-9a-fA-F:]+))")
_FELL_OFF_XID, _RECOVERY_XID = 79, 154
_FILE_POLL_SECONDS = 0.25


class Xid(NamedTuple):
    """An XID error that the driver has logged for a GPU."""

    sequence: int
    address: str
    number: int
    recovery: int = 0
    """What the driver says that the GPU needs from now on, as NVML's enum."""


class Complaint(NamedTuple):
    """A logged GPU error that is not an XID, such as "RmInitAdapter failed!".

    Only an NVML probe can tell whether the GPU is faulty.
    """

    sequence: int
    address: str
    message: str


class ModuleLoaded(NamedTuple):
    """The line that the nvidia module logs when it is loaded."""

    sequence: int


Record = Xid | Complaint | ModuleLoaded


def parse_record(line: bytes) -> Record | None:
    if not (record := _RECORD.match(line.decode("latin-1"))):
        return None
    sequence, message = int(record[1]), record[2]
    if message.startswith("loading NVIDIA UNIX"):
        return ModuleLoaded(sequence)
    if match := _XID.match(message):
        number = int(match[2])
        recovery = int(match[3], 16) if match[3] and number == _RECOVERY_XID else 0
    elif match := _FELL_OFF.match(message) or _FELL_OFF_AT_PROBE.match(message):
        number, recovery = _FELL_OFF_XID, 0  # The driver does not always log the XID too.
    elif match := _COMPLAINT.match(message):
        address = parse_address(f"{match[1] or match[2]}.0")
        return Complaint(sequence, address, message) if address else None
    else:
        return None
    address = parse_address(f"{match[1]}.0")
    return Xid(sequence, address, number, recovery) if address else None


class KernelLog:
    """Follows /dev/kmsg, and yields the driver's records."""

    def __init__(self, path: str) -> None:
        """Open the log. Raises OSError."""
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        if os.isatty(self._descriptor):  # Nodes in containers often link it to the console.
            os.close(self._descriptor)
            raise OSError(errno.EINVAL, "it is a terminal")
        self._unfinished = b""
        self._at_end_of_file = False

    def unread(self) -> Iterator[Record]:
        """Yield the new records, which at first are all that the kernel has. Raises OSError."""
        while True:
            try:
                data = os.read(self._descriptor, 65536)
            except BrokenPipeError:  # Records were overwritten before we came to them.
                continue
            except BlockingIOError:
                return
            self._at_end_of_file = not data
            if not data:
                return
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            yield from filter(None, map(parse_record, lines))

    def wait(self) -> None:
        if self._at_end_of_file:  # A plain file, or /dev/null, would always count as readable.
            time.sleep(_FILE_POLL_SECONDS)
        else:
            poll = select.poll()
            poll.register(self._descriptor, select.POLLIN)
            poll.poll()
