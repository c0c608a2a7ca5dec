"""A local copy of a few API objects, kept current by list and watch."""

import random
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from plugin.kube import labels
from plugin.kube.api import Api, Json
from plugin.kube.errors import ApiError
from plugin.runtime.threads import spawn
from plugin.runtime.timing import Backoff

_HEALTHY_WATCH_SECONDS = 5


def _revision(item: Json) -> int:
    return int(item["metadata"]["resourceVersion"])


def _key(item: Json) -> str:
    name: str = item["metadata"]["name"]
    if namespace := item["metadata"].get("namespace"):
        return f"{namespace}/{name}"
    return name


class Informer:
    """Caches the objects of one collection that match the selectors, and reports each change."""

    def __init__(
        self,
        api: Api,
        path: Callable[[], str],
        on_change: Callable[[], None],
        *,
        field_selector: str = "",
        label_selector: str = "",
    ) -> None:
        """`path` is called before each list. A path without a namespace spans them all."""
        self._api = api
        self._path = path
        self._on_change = on_change
        self._label_selector = label_selector
        self._query: dict[str, str] = {}
        if field_selector:
            self._query["fieldSelector"] = field_selector
        if label_selector:
            self._query["labelSelector"] = label_selector
        self._lock = threading.Lock()
        self._items: dict[str, Json] = {}
        self._deleted_at: dict[str, int] = {}
        """The revisions of deletions that the watch has not passed yet."""
        self._synced_to = -1
        """The list and the watch have brought every change up to this revision."""
        self._listed = False
        self._error: ApiError | None = None

    def start(self, name: str) -> None:
        spawn(name, self._run)

    def items(self) -> dict[str, Json] | None:
        """The objects by `namespace/name`, or by `name` if they are cluster-scoped.

        None before the first list. Raises while the copy is stale.
        """
        with self._lock:
            if self._error:
                raise self._error.with_traceback(None)
            if not self._listed:
                return None
            return dict(self._items)

    def note(self, item: Json, *, deleted: bool = False) -> bool:
        """Take in the owner's own write ahead of the watch, and say whether it was news.

        An object whose labels do not match counts as deleted. Only the server can apply the field
        selector, so do not note an object that was outside it both before and after the write.
        """
        if not labels.matches(self._label_selector, item["metadata"].get("labels") or {}):
            deleted = True
        with self._lock:
            return self._store(item, deleted=deleted)

    def _store(self, item: Json, *, deleted: bool) -> bool:
        """Keep the newer state of an object. At the same revision, a deletion wins."""
        key, revision = _key(item), _revision(item)
        if key in self._items:
            known = _revision(self._items[key])
        else:
            known = self._deleted_at.get(key, self._synced_to)
        if revision < known or (revision == known and not deleted):
            return False
        if deleted:
            self._items.pop(key, None)
            self._deleted_at[key] = revision
        else:
            self._items[key] = item
            self._deleted_at.pop(key, None)
        return True

    def _advance(self, revision: int) -> None:
        """Older states are refused from now on, so older deletions need no record."""
        self._synced_to = revision
        self._deleted_at = {key: at for key, at in self._deleted_at.items() if at > revision}

    def _run(self) -> NoReturn:
        backoff = Backoff(0.2, 20)
        while True:
            began = time.monotonic()
            try:
                path = self._path()
                self._list(path)
                self._watch(path)
            except ApiError as error:
                if error.status != 410:  # Gone: our place in the history is lost, so list again.
                    with self._lock:
                        self._error = error
                    self._on_change()
            if time.monotonic() - began > _HEALTHY_WATCH_SECONDS and self._listed:
                backoff.reset()
            time.sleep(backoff.next())

    def _list(self, path: str) -> None:
        with self._lock:  # Forget all: the server may have been restored to an earlier revision.
            self._items, self._deleted_at = {}, {}
            self._listed, self._synced_to = False, -1
        listing = self._api.request("GET", path, query=self._query)
        revision = _revision(listing)
        items = {_key(item): item for item in listing.get("items") or []}
        with self._lock:
            self._advance(revision)
            # Writes that were noted during the request may be newer than its answer.
            for key, noted in self._items.items():
                if _revision(noted) > revision:
                    items[key] = noted
            for key in self._deleted_at:
                items.pop(key, None)
            self._items = items
            self._listed, self._error = True, None
        self._on_change()

    def _watch(self, path: str) -> None:
        """Start each watch where the last one ended. Returns if the server ends one at once."""
        while True:
            began = time.monotonic()
            resume = {"resourceVersion": str(self._synced_to), "allowWatchBookmarks": "true"}
            for event in self._api.watch(path, self._query | resume, random.randint(300, 600)):
                kind, item = event["type"], event["object"]
                if kind == "ERROR":
                    message = f"the watch on {path} failed: {item.get('message')}"
                    raise ApiError(message, item.get("code", 0))
                self._handle_event(kind, item)
            if time.monotonic() - began < _HEALTHY_WATCH_SECONDS:
                return

    def _handle_event(self, kind: str, item: Json) -> None:
        """The server also sends DELETED for an object that has stopped matching."""
        changed = False
        with self._lock:
            if kind != "BOOKMARK":
                changed = self._store(item, deleted=kind == "DELETED")
            self._advance(_revision(item))
        if changed:
            self._on_change()
