"""The one way back, for a failed prepare, an unprepare and a restart alike.

Each change lists its owners. When the last one has released it, it awaits its undo, which whoever
next holds the GPU's lock carries out. If that fails, the GPU is withdrawn and the undo is retried
in the background.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from plugin.claims.changelog import ChangeLog
from plugin.claims.locks import Locks
from plugin.claims.step import Step
from plugin.host.nvml.client import Nvml
from plugin.model.changes import HardwareChange
from plugin.model.errors import Busy, PluginError
from plugin.runtime.threads import in_parallel, spawn
from plugin.runtime.timing import Backoff, Clock, Deadline

_BACKGROUND_SECONDS = 120.0
_UNKNOWN_KIND = "a later release made it; run that release again, or reboot the node"


class _OtherGpuFirst(Busy):
    """A change that spans GPUs cannot be undone until another of them is ready."""


class UndoRunner:
    """Undoes the changes that have no owner left, from the last step to the first."""

    def __init__(
        self,
        *,
        steps: Sequence[Step],
        changes: ChangeLog,
        gpu_locks: Locks,
        nvml: Nvml,
        on_change: Callable[[], None],
        clock: Clock,
    ) -> None:
        self._changes = changes
        self._gpu_locks = gpu_locks
        self._nvml = nvml
        self._on_change = on_change
        self._clock = clock
        self._step_of = {kind: step for step in steps for kind in step.kinds}
        self._rank = {kind: rank for rank, kind in enumerate(self._step_of)}
        self._spanning_locks = Locks("the change")
        self._backoff: dict[str, Backoff] = defaultdict(lambda: Backoff(1, 60))
        self._not_before: dict[str, Deadline] = {}

    def undo(self, addresses: Collection[str], deadline: Deadline) -> None:
        """Take each GPU's lock, and undo what is pending. What fails stays recorded."""
        self._in_rounds(addresses, partial(self._lock_and_undo, deadline=deadline))

    def undo_locked(self, addresses: Collection[str], deadline: Deadline) -> dict[str, PluginError]:
        """Like `undo`, for a caller that holds the locks. Returns the errors by address."""
        return self._in_rounds(addresses, partial(self._undo_gpu, deadline=deadline))

    def retry_in_background(self) -> None:
        """One thread for each GPU, so that a hang costs no other its recovery."""
        for address in {address for address, change in self._changes.all() if change.awaits_undo}:
            if address not in self._not_before or self._not_before[address].expired:
                spawn("undo", partial(self._undo_if_free, address))

    def _undo_if_free(self, address: str) -> None:
        with suppress(Busy), self._gpu_locks.hold([address], Deadline(0)):
            self.undo_locked([address], Deadline(_BACKGROUND_SECONDS, self._clock))

    def _in_rounds(
        self, addresses: Collection[str], undo_gpu: Callable[[str], None]
    ) -> dict[str, PluginError]:
        """GPUs go side by side. One that has to wait for another goes on in the next round."""
        errors: dict[str, PluginError] = {}

        def attempt(address: str) -> None:
            errors.pop(address, None)
            try:
                undo_gpu(address)
            except PluginError as error:
                errors[address] = error

        waiting = [address for address in addresses if self._pending(address)]
        while waiting:
            before = sum(len(self._pending(address)) for address in addresses)
            in_parallel(attempt, waiting)
            waiting = [a for a in waiting if isinstance(errors.get(a), _OtherGpuFirst)]
            if sum(len(self._pending(address)) for address in addresses) >= before:
                break
        for address in waiting:
            self._withdraw(address, str(errors[address]))
        return errors

    def _lock_and_undo(self, address: str, deadline: Deadline) -> None:
        is_locked = False
        try:
            with self._gpu_locks.hold([address], deadline):
                is_locked = True
                self._undo_gpu(address, deadline)
        except Busy as error:
            if not is_locked:  # Its holder may hang for long.
                self._withdraw(address, str(error))
            raise

    def _undo_gpu(self, address: str, deadline: Deadline) -> None:
        with self._nvml.hold([address]):
            for change in self._pending(address):
                if change.spans_gpus:
                    self._undo_spanning(address, change, deadline)
                else:
                    self._undo_change(address, change, [address], deadline)

    def _undo_spanning(self, address: str, change: HardwareChange, deadline: Deadline) -> None:
        """The last of its GPUs to get this far undoes it for them all."""
        try:
            with self._spanning_locks.hold([f"{change.kind} {change.key}"], deadline):
                entries = self._changes.entries_of(address, change)
                for other, entry in entries.items():
                    later = [c for c in self._pending(other) if self._is_later(c, change)]
                    if later or entry.owners:
                        raise _OtherGpuFirst(f"the undo on {other} has to finish first")
                if entries:
                    self._undo_change(address, change, entries, deadline)
        except _OtherGpuFirst:
            raise
        except Busy as error:
            self._withdraw(address, str(error))
            raise

    def _undo_change(
        self, address: str, change: HardwareChange, gpus: Collection[str], deadline: Deadline
    ) -> None:
        step = self._step_of.get(type(change))
        had_no_time = deadline.is_near
        try:
            if step is None:
                raise PluginError(_UNKNOWN_KIND)
            step.undo(address, change, deadline)
        except (PluginError, OSError) as error:
            why = str(error)
            if had_no_time and deadline.expired:  # Then the error tells nothing of the cause.
                why = change.undo_error or "the call ran out of time"
            elif not (step and step.is_cheap_to_retry(error)):
                self._not_before[address] = Deadline(self._backoff[address].next(), self._clock)
            for gpu in gpus:
                self._changes.mark_undo_failed(gpu, change, why)
            if isinstance(error, OSError):
                raise PluginError(why) from error
            raise
        else:
            for gpu in gpus:
                self._changes.forget(gpu, change)
            self._backoff.pop(address, None)
        finally:
            self._on_change()

    def _pending(self, address: str) -> list[HardwareChange]:
        """In the order of their undo. Unknown kinds come last, so that they block no other."""
        pending = [change for change in self._changes.on(address) if change.awaits_undo]
        pending.sort(key=lambda change: self._rank.get(type(change), -1))
        return pending[::-1]

    def _is_later(self, change: HardwareChange, than: HardwareChange) -> bool:
        return self._rank.get(type(change), -1) > self._rank[type(than)]

    def _withdraw(self, address: str, why: str) -> None:
        """For an undo that could not even begin. An earlier cause is kept."""
        for change in self._pending(address):
            if not change.undo_error:
                self._changes.mark_undo_failed(address, change, why)
        self._on_change()
