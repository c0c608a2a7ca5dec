"""Cleans up claims that the kubelet will never unprepare, since it has lost track of them."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from plugin.host.proc import Proc
from plugin.kubelet.pod_resources import InUse
from plugin.model.claim import Claim, is_gone
from plugin.model.claim_ref import ClaimRef
from plugin.model.errors import PluginError
from plugin.runtime import logs
from plugin.runtime.threads import Loop
from plugin.runtime.timing import Deadline

log = logging.getLogger(__name__)

_SECONDS = 60.0


class Sweeper:
    """Unprepares a claim if the kubelet, the host's processes and the API server say it is unused.

    They are asked in that order, so a claim that is in use costs the API server nothing.
    """

    def __init__(
        self,
        *,
        claims: Callable[[], Collection[Claim]],
        in_use: Callable[[], InUse | None],
        proc: Proc,
        fetch: Callable[[ClaimRef, Deadline], dict[str, Any] | None],
        pool: str,
        unprepare_if: Callable[[str, Callable[[], bool], Deadline], bool],
        interval: float,
    ) -> None:
        self._claims = claims
        self._in_use = in_use
        self._proc = proc
        self._fetch = fetch
        self._pool = pool
        self._interval = interval
        self._unprepare_if = unprepare_if

    def start(self) -> None:
        def one_pass() -> float:
            self.sweep()
            return self._interval

        Loop("sweeper", one_pass).start()

    def sweep(self) -> None:
        claims = [claim for claim in self._claims() if claim.pod_uids and claim.ref.is_named]
        if not claims or (in_use := self._in_use()) is None:
            return
        claims = [claim for claim in claims if not _is_listed(claim, in_use)]
        # A pod that was deleted by force is in neither list, though its containers may still run.
        if not claims or (running := self._proc.running_pods()) is None:
            return
        for claim in claims:
            if not running.intersection(claim.pod_uids):
                self._remove_if_gone(claim)

    def _remove_if_gone(self, claim: Claim) -> None:
        ref, deadline = claim.ref, Deadline(_SECONDS)

        def has_ended() -> bool:
            return is_gone(claim, self._fetch(ref, deadline), self._pool)

        with logs.context(claim=str(ref), uid=ref.uid), suppress(PluginError):
            if self._unprepare_if(ref.uid, has_ended, deadline):
                log.info("unprepared, since the claim is gone and nothing uses it")


def _is_listed(claim: Claim, in_use: InUse) -> bool:
    pods = {f"{claim.ref.namespace}/{pod}" for pod in claim.pods}
    return str(claim.ref) in in_use.claims or bool(pods & in_use.pods)
