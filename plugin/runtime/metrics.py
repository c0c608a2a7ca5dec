"""Prometheus metrics. The first six are the Go driver's, so that its dashboards keep working."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

disable_created_metrics()  # type: ignore[no-untyped-call]

Samples = Mapping[tuple[str, ...], float]


class Reading(Collector):
    """A gauge that is read from its source at each scrape, and so is never stale."""

    def __init__(self, name: str, documentation: str, labels: Sequence[str] = ()) -> None:
        self._name, self._documentation, self._labels = name, documentation, labels
        self.source: Callable[[], Samples] = dict
        REGISTRY.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily(self._name, self._documentation, labels=self._labels)
        for labels, value in self.source().items():
            family.add_metric(labels, value)
        yield family


_CALL = ("driver", "operation")
requests = Counter("nvidia_dra_requests_total", "Claims prepared or unprepared", _CALL)
requests_inflight = Gauge("nvidia_dra_requests_inflight", "Claims being worked on", _CALL)
request_duration = Histogram(
    "nvidia_dra_request_duration_seconds",
    "Time to prepare or unprepare a claim",
    _CALL,
    buckets=[0.05 * 2**n for n in range(9)],
)
errors = {
    operation: Counter(
        f"nvidia_dra_node_{operation}_errors_total",
        f"Claims that failed to {operation}",
        ("driver", "error_type"),
    )
    for operation in ("prepare", "unprepare")
}
prepared_devices = Reading(
    "nvidia_dra_prepared_devices", "Devices of prepared claims", ("node", "driver", "device_type")
)

ready = Reading("gpu_dra_ready", "1 if the node is ready, as /readyz says")
problems = Reading("gpu_dra_problems", "Current problems", ("reason",))
gpu_available = Reading("gpu_dra_gpu_available", "1 if the GPU is on offer", ("address",))
gpu_state = Reading(
    "gpu_dra_gpu_state", "1 for each GPU's state and its reason", ("address", "state", "reason")
)
rebinds = Counter("gpu_dra_rebinds_total", "Binds and unbinds", ("operation", "result"))
rebind_duration = Histogram(
    "gpu_dra_rebind_duration_seconds", "Time that we waited for a bind or unbind", ("operation",)
)
slice_writes = Counter("gpu_dra_slice_writes_total", "Writes of ResourceSlices", ("method",))
publish_errors = Counter("gpu_dra_publish_errors_total", "Failed attempts to publish")
gpu_healthy = Reading("gpu_dra_gpu_healthy", "0 if a fault has withdrawn the GPU", ("address",))
xids = Counter("gpu_dra_xids_total", "XIDs seen", ("address", "xid", "action", "source"))
