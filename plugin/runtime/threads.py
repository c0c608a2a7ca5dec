"""Background threads that cannot die unnoticed."""

import logging
import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import NoReturn, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_PARALLEL = 32


def spawn(name: str, target: Callable[[], object]) -> threading.Thread:
    """Run a thread that handles the faults it expects.

    Any other ends the process: recovery at start is safer than a daemon with a part missing.
    """

    def supervised() -> None:
        try:
            target()
        except BaseException:
            log.critical("the %s thread failed; exiting to recover", name, exc_info=True)
            os._exit(1)

    thread = threading.Thread(target=supervised, name=name, daemon=True)
    thread.start()
    return thread


def in_parallel(act: Callable[[T], R], items: Collection[T]) -> list[R]:
    """Act on each item. Only when all have finished is the first failure raised."""
    if len(items) <= 1:
        return [act(item) for item in items]
    with ThreadPoolExecutor(_PARALLEL) as pool:
        futures = [pool.submit(copy_context().run, act, item) for item in items]
    return [future.result() for future in futures]


class Loop:
    """Repeats a pass whenever it is woken, and after the seconds that the pass returns."""

    def __init__(self, name: str, one_pass: Callable[[], float | None]) -> None:
        self._name = name
        self._one_pass = one_pass
        self._woken = threading.Event()

    def start(self) -> None:
        spawn(self._name, self._run)

    def wake(self) -> None:
        self._woken.set()

    def _run(self) -> NoReturn:
        while True:
            self._woken.clear()  # Before the pass, so that a change during it earns another.
            self._woken.wait(self._one_pass())
