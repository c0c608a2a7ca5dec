"""The DRA service. It answers claim by claim, so one bad claim leaves the others alone."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import grpc
from prometheus_client import Counter, Gauge, Histogram

from plugin.claims.engine import Claims
from plugin.kubelet.server import handler
from plugin.model import DRIVER_NAME
from plugin.model.claim import ClaimRef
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
_ERROR_TYPES = {Busy: "busy", Unavailable: "unavailable"}

Answer = TypeVar("Answer", pb.NodePrepareResourceResponse, pb.NodeUnprepareResourceResponse)


class DraService:
    def __init__(self, claims: Claims, pool: str) -> None:
        self._claims = claims
        self._pool = pool

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        files = (pb.DESCRIPTOR, dra_v1beta1_pb2.DESCRIPTOR)
        return [handler(file.services_by_name["DRAPlugin"], self) for file in files]

    def NodePrepareResources(
        self, request: pb.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> pb.NodePrepareResourcesResponse:
        answers = _each(
            "prepare", self._prepare, pb.NodePrepareResourceResponse, request.claims, context
        )
        return pb.NodePrepareResourcesResponse(claims=answers)

    def NodeUnprepareResources(
        self, request: pb.NodeUnprepareResourcesRequest, context: grpc.ServicerContext
    ) -> pb.NodeUnprepareResourcesResponse:
        answers = _each(
            "unprepare", self._unprepare, pb.NodeUnprepareResourceResponse, request.claims, context
        )
        return pb.NodeUnprepareResourcesResponse(claims=answers)

    def _prepare(self, ref: ClaimRef, deadline: Deadline) -> pb.NodePrepareResourceResponse:
        return pb.NodePrepareResourceResponse(
            devices=[
                pb.Device(
                    request_names=[prepared.grant.allocation.parent_request],
                    pool_name=self._pool,
                    device_name=prepared.grant.allocation.device,
                    cdi_device_ids=prepared.cdi_ids,
                    share_id=prepared.grant.allocation.share_id,
                )
                for prepared in self._claims.prepare(ref, deadline)
            ]
        )

    def _unprepare(self, ref: ClaimRef, deadline: Deadline) -> pb.NodeUnprepareResourceResponse:
        self._claims.unprepare(ref.uid, deadline)
        return pb.NodeUnprepareResourceResponse()


def _each(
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
                with _measured(operation):
                    return act(ref, deadline)
            except PluginError as error:
                log.warning("cannot %s: %s", operation, error)
                return answer_type(error=f"claim {ref}: {error}")
            except Exception as error:
                log.exception("cannot %s", operation)
                return answer_type(error=f"claim {ref}: {error!r}; see the log of gpu-dra")

    return dict(zip(refs, in_parallel(answer, refs.values()), strict=True))


@cache
def _meters(operation: str) -> tuple[Counter, Gauge, Histogram]:
    labels = DRIVER_NAME, operation
    return (
        metrics.requests.labels(*labels),
        metrics.requests_inflight.labels(*labels),
        metrics.request_duration.labels(*labels),
    )


@contextmanager
def _measured(operation: str) -> Iterator[None]:
    (requests, inflight, duration), began = _meters(operation), time.monotonic()
    requests.inc()
    inflight.inc()
    try:
        yield
    except Exception as error:
        kind = next((name for t, name in _ERROR_TYPES.items() if isinstance(error, t)), None)
        metrics.errors[operation].labels(DRIVER_NAME, kind or f"{operation}_devices").inc()
        raise
    finally:
        inflight.dec()
        duration.observe(seconds := time.monotonic() - began)
    log.info("%sd in %.1f ms", operation, seconds * 1000)
