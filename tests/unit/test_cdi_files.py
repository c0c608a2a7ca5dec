import errno
import os

import pytest

from cdi.files import ensure_content, remove_unfinished, write_atomically


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "spec.json").write_bytes(b"old")
    return tmp_path / "spec.json"


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("sync", [False, True])
def test_a_file_gets_its_folder_and_its_mode_whatever_the_umask(tmp_path, sync):
    path = tmp_path / "run/cdi/spec.json"
    umask = os.umask(0o077)
    try:
        write_atomically(path, b"new", sync=sync)
    finally:
        os.umask(umask)
    assert list(path.parent.iterdir()) == [path]
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o644)


def test_a_reader_of_the_old_file_sees_it_whole(spec):
    with spec.open("rb") as reader:
        write_atomically(spec, b"new")
        assert (reader.read(), spec.read_bytes()) == (b"old", b"new")


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(spec, monkeypatch, step):
    monkeypatch.setattr(os, step, failing(OSError(errno.ENOSPC, "disk full")))
    with pytest.raises(OSError, match="disk full"):
        write_atomically(spec, b"new", sync=True)
    assert (list(spec.parent.iterdir()), spec.read_bytes()) == ([spec], b"old")


def test_what_a_killed_writer_leaves_is_unseen_by_runtimes_and_is_swept(spec, monkeypatch):
    monkeypatch.setattr(os, "replace", failing(SystemExit()))
    with pytest.raises(SystemExit):
        write_atomically(spec, b"new")
    [leftover] = set(spec.parent.iterdir()) - {spec}
    assert leftover.suffix not in (".json", ".yaml")
    remove_unfinished(spec.parent)
    assert (list(spec.parent.iterdir()), spec.read_bytes()) == ([spec], b"old")


def test_a_file_is_rewritten_only_if_it_differs(spec):
    inode = spec.stat().st_ino
    assert not ensure_content(spec, b"old")
    assert spec.stat().st_ino == inode
    assert ensure_content(spec, b"new")
    assert spec.read_bytes() == b"new"
