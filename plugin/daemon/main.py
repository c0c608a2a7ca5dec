"""Serves the Kubernetes probes, takes the node's lock, and runs the daemon until it is stopped."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from plugin.config.settings import ProbeSettings, Settings
from plugin.daemon.core import Core
from plugin.daemon.node import NodeDaemon
from plugin.host.instance import InstanceLock
from plugin.inventory.problems import require_good_start
from plugin.kubelet.liveness import Liveness
from plugin.runtime.endpoint import serve_endpoint
from plugin.runtime.status import Problem, Status
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Deadline

log = logging.getLogger(__name__)


def serve(settings: Settings, stopping: threading.Event, on_started: Callable[[], None]) -> None:
    """Run until told to stop. Claims and slices are left as they are."""
    instance, status = InstanceLock(settings.data_dir), Status()
    status.report("daemon", Problem("Starting", "starting", blocking=True, expected=True))
    daemon: NodeDaemon | None = None

    def ping() -> None:
        if daemon:
            daemon.ping()

    # Probes are answered while we wait for our turn, or the kubelet would restart us.
    _serve_probes(settings, status, ping)
    if not instance.acquire(status, stopping):
        return

    daemon = NodeDaemon(settings, status)
    daemon.start_inventory()
    while not daemon.core.inventory.wait_for_first_scan(Deadline(0.1)):
        if stopping.is_set():
            return
    daemon.start_monitoring()
    if daemon.core.settings.current.fail_on_init_error:
        _wait_for_driver_check(daemon.core, stopping)
        require_good_start(status.summary())
    daemon.start_serving()
    status.report("daemon")
    on_started()

    stopping.wait()
    log.info("stopping")
    daemon.stop()


def _wait_for_driver_check(core: Core, stopping: threading.Event) -> None:
    """One answer proves the driver, so another GPU that hangs is not waited for."""
    while not stopping.wait(0.02):
        snapshot = core.inventory.try_scan(1)
        if snapshot.is_complete or any(gpu.has_current_facts for gpu in snapshot.gpus.values()):
            return


def _serve_probes(settings: ProbeSettings, status: Status, ping: Callable[[], None]) -> None:
    if address := settings.http_endpoint:
        start = partial(serve_endpoint, address, settings.metrics_path, status)
        _listen("--http-endpoint", start, status)
    if settings.healthcheck_port >= 0:
        start = partial(Liveness(ping).start, settings.healthcheck_port)
        _listen("--healthcheck-port", start, status)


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
