"""A local copy of a few API objects, kept current by list and watch."""

import random
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from plugin.kube.api import Api, ApiError, Json
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Backoff

_HEALTHY_WATCH_SECONDS = 5


def _revision(item: Json) -> int:
    return int(item["metadata"]["resourceVersion"])


class Mirror:
    """The owner also tells it of its own writes, so that it never acts on an older state."""

    def __init__(
        self, api: Api, path: Callable[[], str], selector: str, on_change: Callable[[], None]
    ) -> None:
        self._api = api
        self._path = path
        self._query = {"fieldSelector": selector}
        self._on_change = on_change
        self._lock = threading.Lock()
        self._entries: dict[str, tuple[int, Json | None]] = {}  # None marks a deletion.
        self._listed = False
        self._listed_at = -1
        self._error: ApiError | None = None

    def start(self, name: str) -> None:
        spawn(name, self._run)

    def items(self) -> dict[str, Json] | None:
        """The objects by name; None before the first list. Raises while the copy is stale."""
        with self._lock:
            if self._error:
                raise self._error.with_traceback(None)
            if not self._listed:
                return None
            return {name: item for name, (_, item) in self._entries.items() if item}

    def note(self, item: Json, *, deleted: bool = False) -> bool:
        """Take in an object unless a newer state of it is known, and say whether it was news."""
        name, state = item["metadata"]["name"], (_revision(item), None if deleted else item)
        with self._lock:
            known = self._entries.get(name, (self._listed_at, None))
            if state[0] < known[0] or (state[0] == known[0] and not deleted):
                return False
            self._entries[name] = state
            return True

    def _run(self) -> NoReturn:
        backoff = Backoff(0.2, 20)
        while True:
            began = time.monotonic()
            try:
                path = self._path()
                self._follow(path, self._list(path))
            except ApiError as error:
                if error.status != 410:  # Gone: our place in the history is lost, so list again.
                    with self._lock:
                        self._error = error
                    self._on_change()
            if time.monotonic() - began > _HEALTHY_WATCH_SECONDS and self._listed:
                backoff.reset()
            time.sleep(backoff.next())

    def _list(self, path: str) -> int:
        with self._lock:  # Forget all: the server may have been restored to an earlier revision.
            self._entries, self._listed, self._listed_at = {}, False, -1
        listing = self._api.request("GET", path, query=self._query)
        listed = {i["metadata"]["name"]: (_revision(i), i) for i in listing.get("items") or []}
        with self._lock:
            self._listed_at = _revision(listing)
            since = {name: e for name, e in self._entries.items() if e[0] > self._listed_at}
            self._entries = {**listed, **since}
            self._listed, self._error = True, None
        self._on_change()
        return _revision(listing)

    def _follow(self, path: str, revision: int) -> None:
        """Watch on from where each watch ends. Returns if the server ends them at once."""
        while True:
            began = time.monotonic()
            query = self._query | {"resourceVersion": str(revision), "allowWatchBookmarks": "true"}
            for event in self._api.watch(path, query, random.randint(300, 600)):
                item = event["object"]
                if event["type"] == "ERROR":
                    raise ApiError(
                        f"the watch on {path} failed: {item.get('message')}", item.get("code", 0)
                    )
                revision = _revision(item)
                if event["type"] != "BOOKMARK" and self.note(
                    item, deleted=event["type"] == "DELETED"
                ):
                    self._on_change()
            if time.monotonic() - began < _HEALTHY_WATCH_SECONDS:
                return
