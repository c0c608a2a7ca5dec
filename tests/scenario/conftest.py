"""Scenarios run the real daemon, over real sockets, on a simulated node."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from plugin.sim.node import SimNode, h100s
from tests.support.forking import ForkingSandbox


@pytest.fixture
def default_sandbox():
    """Forks spare each test a second of imports. test_discovery starts them as in production."""
    return ForkingSandbox


@pytest.fixture
def build(default_sandbox):
    """Make a node and a sandbox around it. The daemon is not started yet."""
    with ExitStack() as cleanup:

        def build(gpus=None, *, sandbox_type=default_sandbox, **options):
            # Not pytest's tmp_path, which is too long for a socket.
            root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            node = SimNode.build(root, h100s(3, prebound=[2]) if gpus is None else gpus, **options)
            sandbox = sandbox_type(root, node.environment | {"RESCAN_INTERVAL": "0.1"})
            cleanup.callback(lambda: print(sandbox.log if sandbox.log_file.exists() else ""))
            return node, cleanup.enter_context(closing(sandbox))

        yield build


@pytest.fixture
def running(build):
    """A daemon that has published gpu-0, gpu-1 and gpu-vfio-2."""
    node, sandbox = build()
    sandbox.start()
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-vfio-2")
    return node, sandbox
