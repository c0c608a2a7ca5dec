"""Unit tests need no process, socket or GPU: at most a folder that is laid out like a host."""

import pytest
from hypothesis import HealthCheck, settings

from cdi.root import Root

# A busy machine must not fail a property.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")


class Tree:
    """A host's `/`, as a container sees it through a mount."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.root = Root("/", str(folder))

    def path(self, path):
        return self.folder / path.lstrip("/")

    def put(self, path, content=b""):
        self._make_way(path).write_bytes(content)

    def link(self, path, target):
        self._make_way(path).symlink_to(target)

    def library(self, folder, name, version, *, soname=1, bits=64):
        file = f"{name}.so.{version}"
        self.put(f"{folder}/{file}", b"\x7fELF" + bytes([bits // 32]))
        self.link(f"{folder}/{name}.so.{soname}", file)

    def driver(self, folder, version="550.127.08", *, bits=64):
        for name in ("libnvidia-ml", "libcuda"):
            self.library(folder, name, version, bits=bits)

    def _make_way(self, path):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).unlink(missing_ok=True)
        return self.path(path)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "host")
