"""The plugin under test."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import grpc

from tests.rigs.bench.common import POLL_S, TIMEOUT_S, T, ms_since, require
from tests.rigs.bench.wire import (
    DRA_SERVICES,
    PB,
    REGISTRATION_SERVICE,
    accepts_connections,
    bind_rpc,
    open_channel,
)


class Plugin:
    """One process tree, registered the way the kubelet does it."""

    def __init__(self, argv: list[str], gates: str, registry_dir: Path, log: Path) -> None:
        require(
            not any(map(accepts_connections, registry_dir.iterdir())),
            f"another plugin is already listening in {registry_dir}",
        )
        with log.open("ab") as output:
            self.started = time.perf_counter()
            self._process = subprocess.Popen(
                argv,
                env=os.environ | {"FEATURE_GATES": gates},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._channel: grpc.Channel | None = None
        try:
            self._register(registry_dir)
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        self.registered_ms = ms_since(self.started)

    def _wait_for(self, what: str, find: Callable[[], T | None]) -> T:
        while not (found := find()):
            status = self._process.poll()
            require(status is None, f"plugin exited with status {status} before opening its {what}")
            require(ms_since(self.started) < TIMEOUT_S * 1000, f"no {what} after {TIMEOUT_S:g} s")
            time.sleep(POLL_S)
        return found

    def _register(self, registry_dir: Path) -> None:
        path = self._wait_for(
            "registration socket",
            lambda: next(filter(accepts_connections, registry_dir.iterdir()), None),
        )
        with open_channel(path) as channel:
            get_info = bind_rpc(channel, f"{REGISTRATION_SERVICE}/GetInfo", "PluginInfo")
            notify = bind_rpc(channel, f"{REGISTRATION_SERVICE}/NotifyRegistrationStatus", "Empty")
            info = get_info(PB["Empty"]())
            require(info.type == "DRAPlugin", f"plugin type is {info.type!r}, not 'DRAPlugin'")
            services = [name for version, name in DRA_SERVICES.items() if version in info.versions]
            require(services, f"no known DRA version among {list(info.versions)}")
            notify(PB["RegistrationStatus"](registered=True))
        self.driver = str(info.name)
        endpoint = info.endpoint or path
        self._wait_for("DRA socket", lambda: accepts_connections(endpoint))
        self._channel = open_channel(endpoint)
        method = f"{services[0]}/Node"
        self.prepare = bind_rpc(self._channel, f"{method}PrepareResources", "PrepareResponse")
        self.unprepare = bind_rpc(self._channel, f"{method}UnprepareResources", "UnprepareResponse")

    def stop(self, signum: int = signal.SIGTERM) -> None:
        if self._channel:
            self._channel.close()
        if self._process.returncode is None:
            os.killpg(self._process.pid, signum)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _pids(self) -> list[int]:
        pids = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                if os.getsid(pid) == self._process.pid:
                    pids.append(pid)
        return pids

    @property
    def processes(self) -> int:
        return len(self._pids())

    def cpu_ms(self) -> float:
        total = 0.0
        for pid in self._pids():
            with suppress(OSError):
                # Linux's id for the CPU clock of another process: finer than /proc's ticks.
                total += time.clock_gettime((~pid << 3) | 2)
                stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                reaped_children_ticks = int(stat[13]) + int(stat[14])
                total += reaped_children_ticks / os.sysconf("SC_CLK_TCK")
        return total * 1000

    def memory_mib(self, kind: str) -> float:
        total_kib = 0
        for pid in self._pids():
            with suppress(OSError):
                rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
                total_kib += sum(map(int, re.findall(rf"^{kind}: +(\d+)", rollup, re.MULTILINE)))
        return total_kib / 1024
