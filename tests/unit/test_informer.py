"""How the informer orders its owner's writes against the list and the watch."""

import queue
import threading

import pytest

from plugin.kube.informer import Informer


def item(name, revision, **labels):
    metadata = {"namespace": "n", "name": name, "resourceVersion": str(revision), "labels": labels}
    return {"metadata": metadata}


class ScriptedApi:
    """Answers the list and the watch only when the test says so."""

    def __init__(self):
        self.listing = threading.Event()
        self._answers = queue.Queue()
        self._waiting = threading.Semaphore(0)

    def request(self, method, path, query):
        self.listing.set()
        return self._answers.get()

    def watch(self, path, query, seconds):
        while True:
            self._waiting.release()
            yield self._answers.get()

    def list(self, revision, *items):
        self._send({"metadata": {"resourceVersion": str(revision)}, "items": items})

    def event(self, kind, item):
        self._send({"type": kind, "object": item})

    def _send(self, answer):
        """Returns once the informer has dealt with it."""
        self._answers.put(answer)
        assert self._waiting.acquire(timeout=60)


def started(**selectors):
    api = ScriptedApi()
    informer = Informer(api, lambda: "/things", lambda: None, **selectors)
    informer.start("test-watch")
    assert api.listing.wait(60)
    return api, informer


def test_writes_during_the_list_count_only_if_they_are_newer():
    api, informer = started()
    informer.note(item("gone-since", 2))
    informer.note(item("changed", 6))
    informer.note(item("deleted", 7), deleted=True)
    assert informer.items() is None
    api.list(5, item("changed", 3), item("deleted", 4), item("other", 1))
    assert informer.items() == {"n/changed": item("changed", 6), "n/other": item("other", 1)}


def test_a_late_event_does_not_bring_back_what_the_owner_deleted():
    api, informer = started()
    api.list(1)
    informer.note(item("a", 3))
    informer.note(item("a", 3), deleted=True)
    api.event("ADDED", item("b", 2))
    api.event("ADDED", item("a", 3))
    assert informer.items().keys() == {"n/b"}


def test_a_deletion_takes_no_memory_and_a_late_note_does_not_undo_it():
    api, informer = started()
    api.list(1, item("a", 1))
    api.event("DELETED", item("a", 3))
    assert not informer._deleted_at
    assert not informer.note(item("a", 2))
    assert informer.items() == {}


@pytest.mark.parametrize(("labels", "kept"), [({"app": "x"}, {"n/a"}), ({"app": "y"}, set())])
def test_a_noted_object_is_kept_only_while_its_labels_match(labels, kept):
    api, informer = started(label_selector="app=x")
    api.list(1, item("a", 1, app="x"))
    informer.note(item("a", 2, **labels))
    assert informer.items().keys() == kept
