"""A sandbox whose daemons are forked from the zygote."""

import multiprocessing
import os
import subprocess
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from plugin.sim.sandbox import Sandbox
from tests.support.waiting import wait_for

_ZYGOTE = "tests.support.zygote"  # Only ever named here, so that pytest is spared its imports.

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, _ZYGOTE])


class ForkedDaemon:
    """As much of `Popen` as a sandbox uses."""

    def __init__(self, *arguments: object, pid_namespace: bool, **options: bool) -> None:
        options["pid_namespace"] = pid_namespace
        self._process = _context.Process(target=_serve, args=arguments, kwargs=options)
        self._process.start()
        self.pid = pid = self._process.pid
        if pid_namespace:  # Signals are for the daemon, and not for the process that reaps it.
            children = Path(f"/proc/{pid}/task/{pid}/children")
            self.pid = int(wait_for(children.read_text, "the namespace's first process"))

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float) -> int:
        self._process.join(timeout)
        if (status := self.poll()) is None:
            raise subprocess.TimeoutExpired("gpu-dra serve", timeout)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkingSandbox(Sandbox):
    patience = 120.0
    pid_namespace = False
    """Whether the daemon is PID 1 of a namespace, as in a pod without hostPID."""
    own_proc = False
    """Whether its /proc then shows that namespace alone."""
    fork_workers = True
    """Otherwise it starts its NVML workers as it does in production."""

    def launch(self, *flags: str) -> ForkedDaemon | subprocess.Popen:
        if self.command != Sandbox.command:
            return super().launch(*flags)
        self.log_file.touch()
        return ForkedDaemon(
            flags,
            self.environment,
            self.log_file,
            pid_namespace=self.pid_namespace,
            own_proc=self.own_proc,
            fork_workers=self.fork_workers,
        )


def _serve(*arguments: object, **options: bool) -> None:
    import_module(_ZYGOTE).serve(*arguments, **options)
