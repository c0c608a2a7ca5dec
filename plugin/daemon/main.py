"""The daemon's life: probes, its turn on the node, serving, and the end."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, Protocol

from plugin.daemon.control import Control
from plugin.daemon.core import Core
from plugin.host.events import HostEvents
from plugin.host.instance import InstanceLock
from plugin.kubelet.liveness import Liveness
from plugin.model.errors import PluginError
from plugin.model.settings import Settings
from plugin.runtime.endpoint import serve_endpoint
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import Loop, in_parallel, spawn

log = logging.getLogger(__name__)

_INIT_ERRORS = ("DriverMissing", "NoGpus", "UnsupportedPlatform", "ConfigMissing", "ConfigInvalid")


class Part(Protocol):
    """Has to look again whenever the host may have changed."""

    def maintain(self) -> None: ...
    def watched_paths(self) -> list[str]: ...


class FrontEnd(Part, Protocol):
    """One of the kubelet's two APIs."""

    def start(self) -> None: ...
    def ping(self) -> None: ...
    def stop(self) -> None: ...


def serve(settings: Settings, stopping: threading.Event, on_started: Callable[[], None]) -> None:
    """Run until told to stop. Claims and slices are left as they are."""
    instance = InstanceLock(settings.data_dir)
    status, liveness = Status(), Liveness()
    status.report("daemon", Problem("Starting", "starting", blocking=True, expected=True))

    # Probes are answered while we wait for our turn, or the kubelet would restart us.
    if address := settings.http_endpoint:
        start = partial(serve_endpoint, address, settings.metrics_path, status)
        _listen("--http-endpoint", start, status)
    if settings.healthcheck_port >= 0:
        _listen("--healthcheck-port", partial(liveness.start, settings.healthcheck_port), status)
    if not instance.acquire(status, stopping):
        return

    events = HostEvents()  # Before the first look, so that no change falls between the two.
    core = Core(settings, status)
    core.start()
    if core.settings.current.fail_on_init_error:
        _require_good_start(core, stopping)
    front_ends: list[FrontEnd] = [core.advertiser()]
    if settings.with_dra:
        from plugin.daemon.dra import Dra  # The API client is slow to import; NVML works meanwhile.

        front_ends.append(Dra(core))
    for front_end in front_ends:
        front_end.start()
        liveness.checks.append(front_end.ping)
    spawn(
        "host",
        partial(_follow_host, [core, *front_ends, Control(core)], events, settings.rescan_interval),
    )
    status.report("daemon")
    on_started()

    stopping.wait()
    log.info("stopping")
    in_parallel(lambda front_end: front_end.stop(), front_ends)


def _follow_host(parts: Sequence[Part], events: HostEvents, interval: float) -> NoReturn:
    while True:
        events.watch(path for part in parts for path in part.watched_paths())
        for part in parts:
            part.maintain()
        events.wait(interval)


def _require_good_start(core: Core, stopping: threading.Event) -> None:
    while not stopping.wait(0.02):
        snapshot = core.inventory.refresh()
        answered = (
            g.facts and not (g.pending or g.reason or g.is_prebound) for g in snapshot.gpus.values()
        )
        if snapshot.settled or any(answered):  # One answer proves the driver; another GPU may hang.
            break
    for problem in core.status.summary().problems:
        if problem.reason in _INIT_ERRORS:
            raise PluginError(f"{problem.message} (with FAIL_ON_INIT_ERROR=false we would wait)")


def _listen(flag: str, start: Callable[[], None], status: Status) -> None:
    """Keep trying for a port: the instance before us may still have it."""

    def attempt() -> float | None:
        try:
            start()
        except OSError as error:
            message = f"cannot listen on {flag}: {error.strerror or error}; free it or change it"
            status.report(flag, Problem("PortUnavailable", message))
            return 1.0
        status.report(flag)
        return None

    Loop(flag, attempt).start()
