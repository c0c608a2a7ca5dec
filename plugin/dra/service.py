"""The DRA service. It answers claim by claim, so one bad claim leaves the others alone."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import grpc
from prometheus_client import Counter, Gauge, Histogram

from plugin.dra.driver import Driver
from plugin.kubelet.server import handler
from plugin.model.claim_ref import ClaimRef
from plugin.model.errors import Busy, PluginError, Unavailable
from plugin.runtime import logs, metrics
from plugin.runtime.threads import in_parallel
from plugin.runtime.timing import Deadline
from protos import dra_v1_pb2 as pb
from protos import dra_v1beta1_pb2

log = logging.getLogger(__name__)

DRA_SERVICE = pb.DESCRIPTOR.services_by_name["DRAPlugin"]
VERSIONS = ("v1.DRAPlugin", "v1beta1.DRAPlugin")
KUBELET_SECONDS = 45.0
_OUR_SHARE = 0.93  # The kubelet discards a late answer, and with it the reason.

Answer = TypeVar("Answer", pb.NodePrepareResourceResponse, pb.NodeUnprepareResourceResponse)


class DraService:
    """Passes each claim of a call to the driver, side by side, and measures and logs that."""

    def __init__(self, driver: Driver, pool: str) -> None:
        self._driver = driver
        self._pool = pool

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        files = (pb.DESCRIPTOR, dra_v1beta1_pb2.DESCRIPTOR)
        return [handler(file.services_by_name["DRAPlugin"], self) for file in files]

    def NodePrepareResources(
        self, request: pb.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> pb.NodePrepareResourcesResponse:
        answers = self._each(
            "prepare", self._prepare, pb.NodePrepareResourceResponse, request.claims, context
        )
        return pb.NodePrepareResourcesResponse(claims=answers)

    def NodeUnprepareResources(
        self, request: pb.NodeUnprepareResourcesRequest, context: grpc.ServicerContext
    ) -> pb.NodeUnprepareResourcesResponse:
        answers = self._each(
            "unprepare", self._unprepare, pb.NodeUnprepareResourceResponse, request.claims, context
        )
        return pb.NodeUnprepareResourcesResponse(claims=answers)

    def _prepare(self, ref: ClaimRef, deadline: Deadline) -> pb.NodePrepareResourceResponse:
        return pb.NodePrepareResourceResponse(
            devices=[
                pb.Device(
                    request_names=[prepared.request],
                    pool_name=self._pool,
                    device_name=prepared.name,
                    cdi_device_ids=prepared.cdi_ids,
                    share_id=prepared.share_id,
                )
                for prepared in self._driver.prepare(ref, deadline)
            ]
        )

    def _unprepare(self, ref: ClaimRef, deadline: Deadline) -> pb.NodeUnprepareResourceResponse:
        self._driver.unprepare(ref, deadline)
        return pb.NodeUnprepareResourceResponse()

    def _each(
        self,
        operation: str,
        act: Callable[[ClaimRef, Deadline], Answer],
        answer_type: type[Answer],
        claims: Iterable[pb.Claim],
        context: grpc.ServicerContext,
    ) -> dict[str, Answer]:
        deadline = Deadline(min(context.time_remaining(), KUBELET_SECONDS) * _OUR_SHARE)
        refs = {claim.uid: ClaimRef(claim.namespace, claim.name, claim.uid) for claim in claims}

        def answer(ref: ClaimRef) -> Answer:
            with logs.context(claim=str(ref), uid=ref.uid):
                try:
                    with _measured(self._driver.name, operation):
                        return act(ref, deadline)
                except PluginError as error:
                    log.warning("cannot %s: %s", operation, error)
                    return answer_type(error=f"claim {ref}: {error}")
                except Exception as error:
                    log.exception("cannot %s", operation)
                    return answer_type(error=f"claim {ref}: {error!r}; see the log of gpu-dra")

        return dict(zip(refs, in_parallel(answer, refs.values()), strict=True))


@cache
def _meters(driver: str, operation: str) -> tuple[Counter, Gauge, Histogram]:
    labels = driver, operation
    return (
        metrics.requests.labels(*labels),
        metrics.requests_inflight.labels(*labels),
        metrics.request_duration.labels(*labels),
    )


@contextmanager
def _measured(driver: str, operation: str) -> Iterator[None]:
    requests, inflight, duration = _meters(driver, operation)
    began = time.monotonic()
    requests.inc()
    inflight.inc()
    try:
        yield
    except Exception as error:
        metrics.errors[operation].labels(driver, _error_type(error, operation)).inc()
        raise
    finally:
        seconds = time.monotonic() - began
        inflight.dec()
        duration.observe(seconds)
    log.info("%sd in %.1f ms", operation, seconds * 1000)


def _error_type(error: Exception, operation: str) -> str:
    if isinstance(error, Busy):
        return "busy"
    return "unavailable" if isinstance(error, Unavailable) else f"{operation}_devices"
