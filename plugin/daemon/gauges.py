"""Connects the gauges about GPUs and claims to the snapshot and the records."""

from collections import Counter

from plugin.daemon.core import Core
from plugin.model import DRIVER_NAME
from plugin.model.availability import Availability, Reason
from plugin.runtime import metrics


def export_gauges(core: Core) -> None:
    node = core.settings.current.node_name

    def gpus() -> list[tuple[str, Availability]]:
        return [(gpu.address, gpu.availability) for gpu in core.inventory.snapshot.gpus.values()]

    metrics.gpu_available.source = lambda: {(gpu,): it.is_available for gpu, it in gpus()}
    metrics.gpu_healthy.source = lambda: {
        (gpu,): it.reason != Reason.UNHEALTHY for gpu, it in gpus()
    }
    metrics.gpu_state.source = lambda: {(gpu, it.state, it.reason): 1 for gpu, it in gpus()}
    metrics.prepared_devices.source = lambda: Counter(
        (node, DRIVER_NAME, device.type) for plan in core.claims.plans() for device in plan.devices
    )
