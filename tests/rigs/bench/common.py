"""What every part of the benchmark needs."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")

RESOURCE_API = "/apis/resource.k8s.io/v1"
REQUEST_NAME = "device"
TIMEOUT_S = 45.0
POLL_S = 0.002
FLOOR_SAMPLES = 200


class BenchError(Exception):
    """A wrong answer from the plugin, or an environment that cannot be used."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BenchError(message)


def ms_since(start: float) -> float:
    return (time.perf_counter() - start) * 1000


def timed(action: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = action()
    return ms_since(start), result
