"""Full and read-only disks, which are real mounts in a mount namespace of the tests' own."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest

from plugin.sim.node import h100s
from tests.support.dividing import refusal
from tests.support.handover import LONG, Handover
from tests.support.kinds import Scene
from tests.support.traces import leftovers

INSIDE = "GPU_DRA_TEST_OWN_MOUNTS"
UNSHARE = ("unshare", "--mount", "--propagation=private")


def test_in_a_mount_namespace():
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    argv = [*UNSHARE, sys.executable, "-m", "pytest", "-q", __file__, "-k", "TestDisks"]
    assert subprocess.run(argv, env=os.environ | {INSIDE: "1"}).returncode == 0


@contextmanager
def mounted(folder, *arguments):
    subprocess.run(["mount", *arguments, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def read_only(folder):
    return mounted(folder, "--bind", "-o", "ro", folder)


@contextmanager
def full(folder):
    with suppress(OSError), open(folder / "ballast", "wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))
    yield
    (folder / "ballast").unlink()


@pytest.mark.parametrize("disk", ["data_dir", "cdi_dir"])
class TestDisks:
    __test__ = INSIDE in os.environ

    @pytest.fixture
    def scene(self, build):
        scene = Scene(build, "whole", "on-demand", "dynamic-mig", "time-sliced", "mps", "prebound")
        with ExitStack() as mounts:
            for folder in (scene.sandbox.data_dir, scene.sandbox.cdi_dir):
                folder.mkdir(parents=True)
                mounts.enter_context(mounted(folder, "-t", "tmpfs", "-o", "size=1m", "small"))
            scene.start()
            scene.wait_until_offered()
            scene.idle, scene.claims = scene.state(), list(map(scene.allocate, scene.kinds))
            yield scene
            scene.sandbox.close()

    @staticmethod
    def errors(scene, call):
        return [a.error for a in getattr(scene.sandbox.kubelet, call)(*scene.claims).values()]

    def check_prepare(self, scene, fault, folder, why):
        """It fails whole while the fault lasts, and works as soon as that has ended."""
        with fault(folder):
            for claim in scene.claims:
                assert why in (error := refusal(scene.sandbox, claim)) and str(folder) in error
            assert scene.hardware() == scene.idle["hardware"]
            assert not any(self.errors(scene, "unprepare"))
        scene.wait_for_state(scene.idle)
        assert not any(self.errors(scene, "prepare"))

    def test_full(self, scene, disk):
        folder = getattr(scene.sandbox, disk)
        self.check_prepare(scene, full, folder, "No space left on device")
        with full(folder):
            assert not any(self.errors(scene, "unprepare"))
        scene.wait_for_state(scene.idle)
        scene.wait_until_offered()

        assert not any(self.errors(scene, "prepare"))
        with full(folder):
            assert not any(self.errors(scene, "unprepare"))
            scene.sandbox.stop(signal.SIGKILL)
            scene.start()
        scene.wait_for_state(scene.idle)
        scene.wait_until_offered()

    def test_read_only(self, scene, disk):
        folder = getattr(scene.sandbox, disk)
        self.check_prepare(scene, read_only, folder, "Read-only file system")
        with read_only(folder):
            for error in self.errors(scene, "unprepare"):
                assert f"cannot delete {folder}" in error
        assert not any(self.errors(scene, "unprepare"))
        scene.wait_for_state(scene.idle)
        scene.wait_until_offered()


class TestDisksDuringAHandover:
    __test__ = INSIDE in os.environ

    @pytest.mark.parametrize("killed", ["while it is full", "once there is room"])
    def test_a_pod_ends_before_its_claim_is_adopted_and_a_restart_knows_it(self, build, killed):
        node, sandbox = build(h100s(1))
        old = Handover(node, sandbox)
        with mounted(sandbox.data_dir, "-t", "tmpfs", "-o", "size=1m", "small"):
            old.add("job", old.gpu(0), config=[LONG])
            old.set(0, time_slice=3)
            old.write()
            away = node.driver_root.rename(node.root / "away")
            sandbox.start()
            with full(sandbox.data_dir):
                old.end("job")
                if killed == "while it is full":
                    sandbox.stop(signal.SIGKILL)
            assert old.specs() == set()
            if killed == "once there is room":
                sandbox.wait_for(lambda: any(sandbox.data_dir.glob("adopted/*.json")), "the mark")
                sandbox.stop(signal.SIGKILL)

            away.rename(node.driver_root)
            sandbox.start()
            old.wait_logged("adopted the Go driver's claim")
            assert old.listed().keys() == old.specs() == set()
            sandbox.wait_for(lambda: old.hardware(0).time_slice == 0, "the undo")
            sandbox.wait_for(lambda: not leftovers(sandbox), "the claim's files to go")
            sandbox.stop()
