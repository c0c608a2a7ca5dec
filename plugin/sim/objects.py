"""The simulated API server's storage: objects, their revisions, and the history for watches."""

import copy
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]


class Refusal(Exception):
    """An error status that the simulated server answers with."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def status(self) -> Json:
        return {"kind": "Status", "code": self.code, "message": str(self)}


def matches(item: Json, selector: str) -> bool:
    terms = (re.split("[.=]", term, maxsplit=2) for term in selector.split(",") if term)
    return all(item[section].get(field) == value for section, field, value in terms)


class Objects:
    """Holds objects by collection: a resource's plural, with `/namespace` after it if any."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._items: dict[tuple[str, str], Json] = {}
        self._history: list[tuple[str, str, Json]] = []
        self._compactions = 0

    def get(self, collection: str, name: str) -> Json:
        with self._changed:
            if (collection, name) not in self._items:
                raise Refusal(404, f'{collection} "{name}" not found')
            return copy.deepcopy(self._items[collection, name])

    def listing(self, collection: str, selector: str = "") -> Json:
        with self._changed:
            found = (self.get(*key) for key in sorted(self._items) if key[0] == collection)
            items = [item for item in found if matches(item, selector)]
            return {"metadata": {"resourceVersion": str(len(self._history))}, "items": items}

    def create(self, collection: str, item: Json) -> Json:
        with self._changed:
            metadata = item["metadata"]
            metadata.setdefault("uid", str(uuid.uuid4()))
            if "name" not in metadata:
                metadata["name"] = metadata["generateName"] + metadata["uid"][:5]
            if (collection, metadata["name"]) in self._items:
                raise Refusal(409, f'{collection} "{metadata["name"]}" already exists')
            return self._commit("ADDED", collection, item)

    def update(self, collection: str, item: Json) -> Json:
        with self._changed:
            stored = self.get(collection, item["metadata"]["name"])
            if item["metadata"].get("resourceVersion") != stored["metadata"]["resourceVersion"]:
                raise Refusal(409, "the object has been modified")
            return self._commit("MODIFIED", collection, item)

    def change(self, collection: str, name: str, edit: Callable[[Json], object]) -> Json:
        with self._changed:
            edit(item := self.get(collection, name))
            return self.update(collection, item)

    def delete(self, collection: str, name: str) -> Json:
        with self._changed:
            item = self._commit("DELETED", collection, self.get(collection, name))
            del self._items[collection, name]
            return item

    def compact(self) -> None:
        """End every watch with 410 Gone."""
        with self._changed:
            self._compactions += 1
            self._changed.notify_all()

    def watch(self, collection: str, selector: str, revision: int) -> Iterator[Json]:
        compactions = self._compactions
        while True:
            with self._changed:
                while len(self._history) == revision and compactions == self._compactions:
                    self._changed.wait()
                if compactions != self._compactions:
                    break
                news, revision = self._history[revision:], len(self._history)
            for kind, where, item in news:
                if where == collection and matches(item, selector):
                    yield {"type": kind, "object": item}
        yield {"type": "ERROR", "object": Refusal(410, "too old resource version").status}

    def _commit(self, kind: str, collection: str, item: Json) -> Json:
        item = copy.deepcopy(item)
        item["metadata"]["resourceVersion"] = str(len(self._history) + 1)
        self._items[collection, item["metadata"]["name"]] = item
        self._history.append((kind, collection, item))
        self._changed.notify_all()
        return copy.deepcopy(item)
