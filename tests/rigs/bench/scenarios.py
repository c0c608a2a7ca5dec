"""What is measured."""

import math
import os
import re
import shlex
import signal
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tests.rigs.bench.checker import Checker
from tests.rigs.bench.common import (
    FLOOR_SAMPLES,
    TIMEOUT_S,
    BenchError,
    Json,
    ms_since,
    require,
    timed,
)
from tests.rigs.bench.node import nvml_starts
from tests.rigs.bench.process import Plugin
from tests.rigs.bench.scheduler import Claim, Device, Scheduler, independent_devices
from tests.rigs.bench.wire import PB

FLAGS = (
    "--node-name {node} --kubeconfig {kubeconfig} --cdi-root {cdi_dir} "
    "--kubelet-registrar-directory-path {registry_dir} --kubelet-plugins-directory-path {state_dir}"
)

PLAIN = "NVMLDeviceHealthCheck=true"
TIME_SLICED = {
    "apiVersion": "resource.nvidia.com/v1beta1",
    "kind": "GpuConfig",
    "sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}},
}

Samples = dict[str, list[float]]


@dataclass
class Options:
    plugins: list[tuple[str, str]]
    kubeconfig: Path
    node_name: str
    registry_dir: Path | None
    cdi_dir: Path | None
    work_dir: Path | None
    devices: str
    only: str
    rounds: int
    starts: int
    samples: int
    bursts: int
    burst_size: int
    held: list[int]
    pace: float
    rest: float
    idle: float
    json: Path | None


def machine_cpu_ticks() -> tuple[int, int]:
    """Idle and total ticks of all CPUs together."""
    ticks = [int(n) for n in Path("/proc/stat").read_text().split(maxsplit=9)[1:9]]
    return ticks[3] + ticks[4], sum(ticks)


class Round:
    """One pass through all scenarios for one plugin."""

    plugin: Plugin
    checker: Checker
    devices: list[Device]
    launch: Callable[[], Plugin]

    def __init__(self, options: Options, scheduler: Scheduler, command: str, work: Path) -> None:
        self.options = options
        self.scheduler = scheduler
        self.command = command
        self.work = work
        self.log = work / "plugin.log"
        self.samples: Samples = defaultdict(list)

    def run(self) -> Samples:
        """Each set of gates gets a start of its own, since the Go driver's exclude each other."""
        plain = (
            *(self.idle, self.floors, self.spaced, self.back_to_back, self.repeated, self.burst),
            *(self.watching, self.with_claims_held, self.restart),
        )
        for gates, devices, scenarios in (
            (PLAIN, self.options.devices, plain),
            ("TimeSlicingSettings=true", self.options.devices, [self.time_sliced]),
            ("DynamicMIG=true", ".*-mig-1g.*", [self.dynamic_mig]),
        ):
            if chosen := [s for s in scenarios if re.search(self.options.only, s.__name__)]:
                self.play(gates, devices, chosen)
        return self.samples

    def play(self, gates: str, devices: str, scenarios: list[Callable[[], None]]) -> None:
        for _ in range(self.options.starts - 1 if gates == PLAIN else 0):
            with self.cold_start(gates, devices):
                pass
        with self.cold_start(gates, devices):
            for scenario in scenarios:
                time.sleep(self.options.rest)
                scenario()
                self.checker.nothing_left()

    def record(self, metric: str | None, value: float) -> None:
        if metric:
            self.samples[metric].append(value)

    def prepare(self, claim: Claim, metric: str | None = None) -> Claim:
        elapsed, response = timed(partial(self.plugin.prepare, claim.as_request()))
        self.checker.prepared(claim, response)
        self.record(metric, elapsed)
        return claim

    def release(self, claim: Claim, metric: str | None = None) -> None:
        elapsed, response = timed(partial(self.plugin.unprepare, claim.as_request()))
        self.checker.unprepared(claim, response)
        self.record(metric, elapsed)
        self.scheduler.delete(claim)

    def allocate(self, index: int, *, shared: bool = False, config: Json | None = None) -> Claim:
        device = self.devices[index % len(self.devices)]
        return self.scheduler.allocate(device, shared=shared, config=config)

    def cycles(self, label: str, count: int, pace: float, config: Json | None = None) -> None:
        for index in range(count):
            time.sleep(pace)
            claim = self.prepare(self.allocate(index, config=config), f"prepare, {label} (ms)")
            self.release(claim, f"unprepare, {label} (ms)")

    @contextmanager
    def cold_start(self, gates: str, pattern: str) -> Iterator[None]:
        """Starts the plugin with no state and no slices, and times its first claim."""
        root = Path(tempfile.mkdtemp(prefix="", dir=self.work))
        registry_dir = self.options.registry_dir or root / "registry"
        cdi_dir = self.options.cdi_dir or root / "cdi"
        dirs = {"registry_dir": registry_dir, "cdi_dir": cdi_dir, "state_dir": root / "state"}
        for directory in dirs.values():
            directory.mkdir(parents=True, exist_ok=True)
        values = {"node": self.options.node_name, "kubeconfig": self.options.kubeconfig, **dirs}
        argv = shlex.split(self.command.replace("{flags}", FLAGS))
        for key, value in values.items():
            argv = [word.replace(f"{{{key}}}", str(value)) for word in argv]
        self.launch = partial(Plugin, argv, gates, registry_dir, self.log)

        self.scheduler.reset()
        pool = self.scheduler.expect_pool()
        self.plugin = self.launch()
        try:
            try:
                published, devices = pool.result(TIMEOUT_S)
            except TimeoutError:
                raise BenchError(f"no complete ResourceSlice pool after {TIMEOUT_S:g} s") from None
            require(devices[0].driver == self.plugin.driver, "slices name a different driver")
            self.devices = independent_devices(devices, pattern, self.options.burst_size)
            self.checker = Checker(cdi_dir)
            if gates == PLAIN:
                to_slices = (published - self.plugin.started) * 1000
                self.record("start to registered (ms)", self.plugin.registered_ms)
                self.record("start to slices published (ms)", to_slices)
                self.cycles("first ever", 1, self.options.pace)
            yield
        finally:
            self.plugin.stop()

    def idle(self, label: str = "idle") -> None:
        cpu, (idle_before, total_before) = self.plugin.cpu_ms(), machine_cpu_ticks()
        time.sleep(self.options.idle)
        idle_after, total_after = machine_cpu_ticks()
        share = (self.plugin.cpu_ms() - cpu) / 1000 / self.options.idle
        self.record(f"{label} CPU (% of a core)", 100 * share)
        self.record(f"{label} RSS (MiB)", self.plugin.memory_mib("Rss"))
        self.record(f"{label} PSS (MiB)", self.plugin.memory_mib("Pss"))
        self.record(f"{label} processes", self.plugin.processes)
        idle_share = (idle_after - idle_before) / max(total_after - total_before, 1)
        self.record(f"noise: machine busy while {label} (%)", 100 * (1 - idle_share))

    def floors(self) -> None:
        def write_durably() -> None:
            with open(self.work / "floor.tmp", "wb", buffering=0) as file:
                file.write(b"x" * 4096)
                os.fsync(file.fileno())
            os.replace(self.work / "floor.tmp", self.work / "floor")

        claim = self.allocate(0)
        actions: dict[str, Callable[[], object]] = {
            "empty gRPC round trip": partial(self.plugin.prepare, PB["ClaimsRequest"]()),
            "API GET of a claim": partial(self.scheduler.api.request, "GET", claim.path),
            "fsynced 4 KiB file": write_durably,
        }
        for name, action in actions.items():
            for _ in range(FLOOR_SAMPLES):
                self.record(f"floor: {name} (ms)", timed(action)[0])
        self.scheduler.delete(claim)

    def spaced(self) -> None:
        self.cycles("spaced", math.ceil(self.options.samples / 2), self.options.pace)

    def back_to_back(self) -> None:
        cpu = self.plugin.cpu_ms()
        self.cycles("back to back", self.options.samples, 0)
        cpu_per_claim = (self.plugin.cpu_ms() - cpu) / self.options.samples
        self.record("CPU per prepare+unprepare (ms)", cpu_per_claim)

    def repeated(self) -> None:
        claim = self.prepare(self.allocate(0))
        for _ in range(self.options.samples):
            self.prepare(claim, "prepare, repeated (ms)")
        self.release(claim)

    def burst(self) -> None:
        size = len(self.devices)

        def at_once(
            verb: str, rpc: Callable[[Any], Any], check: Callable[[Claim, Any], None]
        ) -> None:
            barrier = threading.Barrier(size)

            def call(request: Any) -> tuple[float, Any, float]:
                barrier.wait()
                return time.perf_counter(), rpc(request), time.perf_counter()

            with ThreadPoolExecutor(size) as threads:
                calls = list(threads.map(call, [claim.as_request() for claim in claims]))
            for claim, (start, response, end) in zip(claims, calls, strict=True):
                check(claim, response)
                self.record(f"{verb}, burst of {size}, each (ms)", (end - start) * 1000)
            starts, _, ends = zip(*calls, strict=True)
            self.record(f"{verb}, burst of {size}, all done (ms)", (max(ends) - min(starts)) * 1000)

        for _ in range(self.options.bursts):
            claims = [self.allocate(index) for index in range(size)]
            at_once("prepare", self.plugin.prepare, self.checker.prepared)
            at_once("unprepare", self.plugin.unprepare, self.checker.unprepared)
            for claim in claims:
                self.scheduler.delete(claim)
            time.sleep(self.options.rest)

    def watching(self) -> None:
        """At rest with every GPU claimed, one by one, and so watched for XIDs."""
        claims = []
        for index in range(len(self.devices)):
            claims.append(self.prepare(self.allocate(index)))
            time.sleep(self.options.pace)
        time.sleep(max(self.options.rest, 3))
        self.idle(f"{len(claims)} watched")
        for claim in claims:
            self.release(claim)

    def time_sliced(self) -> None:
        self.changing("time-sliced", TIME_SLICED)

    def dynamic_mig(self) -> None:
        self.changing("dynamic MIG", None)

    def changing(self, label: str, config: Json | None) -> None:
        """Claims that change their GPU."""
        self.cycles(label, math.ceil(self.options.samples / 2), self.options.pace, config)
        time.sleep(self.options.rest)
        claim, before = self.allocate(0, config=config), nvml_starts()
        self.prepare(claim)
        if before is not None:
            self.record(f"GPUs opened by NVML starts, {label}", nvml_starts() - before)
        self.release(claim)

    def with_claims_held(self) -> None:
        held: list[Claim] = []
        for target in sorted(self.options.held):
            while len(held) < target:
                held.append(self.prepare(self.allocate(len(held), shared=True)))
            time.sleep(self.options.rest)
            self.cycles(f"{target} held", math.ceil(self.options.samples / 4), self.options.pace)
            self.record(f"RSS, {target} held (MiB)", self.plugin.memory_mib("Rss"))
            self.checker.still_prepared(held)
        for claim in held:
            self.release(claim)

    def restart(self) -> None:
        claims = [self.prepare(self.allocate(index)) for index in range(len(self.devices))]
        for _ in range(self.options.starts):
            self.plugin.stop(signal.SIGKILL)
            self.plugin = self.launch()
            response = self.plugin.prepare(claims[0].as_request())
            elapsed = ms_since(self.plugin.started)
            self.checker.prepared(claims[0], response)
            self.checker.still_prepared(claims)
            self.record(f"restart to serving, {len(claims)} held (ms)", elapsed)
        for claim in claims:
            self.release(claim)
