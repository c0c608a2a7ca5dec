"""Binds and unbinds PCI drivers through sysfs, with one write at a time for each GPU."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plugin.host.children import StillRunning, run_child
from plugin.model.errors import PluginError
from plugin.runtime import metrics
from plugin.runtime.timing import Deadline


class Binder:
    """Binds and unbinds the PCI functions of one GPU's card.

    A write that timed out still lands later, and until then the driver link is wrong. So each
    write's child inherits a lock on the GPU's marker file. While that child lives, nobody starts
    another write: not we, and not a successor, even one in another PID namespace.
    """

    def __init__(
        self, sysfs: Path, markers: Path, timeout: float, address: str, deadline: Deadline
    ) -> None:
        self._pci = sysfs / "bus/pci"
        self._marker = markers / address
        self._timeout = timeout
        self._deadline = deadline

    def require_idle(self) -> None:
        """Raise StillRunning if an earlier write for this GPU has not returned."""
        with self._lock():
            pass

    def override(self, address: str) -> str | None:
        """Read `driver_override` in a child: on some kernels it blocks while a rebind hangs."""
        path = self._pci / "devices" / address / "driver_override"
        text = self._run(f"the read of driver_override of {address}", "cat", path).strip()
        return None if text in ("(null)", "") else text

    def set_override(self, address: str, driver: str | None) -> None:
        # Only a newline clears it. "(null)" would be taken for a driver's name.
        path = self._pci / "devices" / address / "driver_override"
        self._run(f"the write to driver_override of {address}", "tee", path, driver or "")

    def unbind(self, address: str, driver: str) -> None:
        path = self._pci / "drivers" / driver / "unbind"
        with _measured("unbind"):
            self._run(f"the unbind of {address} from {driver}", "tee", path, address)

    def bind(self, address: str, driver: str) -> None:
        """Bind to the driver by name, because `drivers_probe` reports success even if it fails."""
        path = self._pci / "drivers" / driver / "bind"
        with _measured("bind"):
            self._run(f"the bind of {address} to {driver}", "tee", path, address)

    def _run(self, what: str, program: str, path: Path, line: str = "") -> str:
        deadline = Deadline(min(self._timeout, self._deadline.remaining))
        with self._lock() as lock:
            os.ftruncate(lock, 0)
            os.write(lock, what.encode())
            return run_child(what, [program, str(path)], deadline, stdin=f"{line}\n", keep=[lock])

    @contextmanager
    def _lock(self) -> Iterator[int]:
        try:
            self._marker.parent.mkdir(parents=True, exist_ok=True)
            with open(self._marker, "ab") as marker:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                left_to_child = False
                try:
                    yield marker.fileno()
                except StillRunning:
                    left_to_child = True
                    raise
                finally:
                    # Closing is not enough: a child that another thread is starting has a copy.
                    if not left_to_child:
                        fcntl.flock(marker, fcntl.LOCK_UN)
        except BlockingIOError:
            what = self._marker.read_text() or "a write"
            raise StillRunning(f"{what} has not returned") from None
        except OSError as error:
            raise PluginError(f"cannot use {self._marker}: {error.strerror}") from error


@contextmanager
def _measured(operation: str) -> Iterator[None]:
    try:
        with metrics.rebind_duration.labels(operation).time():
            yield
    except PluginError as error:
        result = "hung" if isinstance(error, StillRunning) else "failed"
        metrics.rebinds.labels(operation, result).inc()
        raise
    metrics.rebinds.labels(operation, "done").inc()
