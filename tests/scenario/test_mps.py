"""MPS daemons as plain processes. The simulated one logs its start and each command."""

import fcntl
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from plugin.claims.steps.mps_pods import SUPERVISOR
from plugin.sim.mig import uuid_of
from plugin.sim.node import h100s
from tests.support.dividing import DYNAMIC, THREE_G, hardware, layout, mps, refusal
from tests.support.waiting import wait_for

EXCLUSIVE = 3


def daemon_log(container):
    folder = Path(container.mounts[container.env["CUDA_MPS_PIPE_DIRECTORY"]]).parent
    return [line.split() for line in (folder / "log/control.log").read_text().splitlines()]


def is_running(pid):
    return Path("/proc", pid).exists()


def modes(node):
    return [gpu.compute_mode for gpu in node.hardware.read().gpus.values()]


def test_a_daemon_gets_its_limits_outlives_the_plugin_and_is_restarted_if_it_dies(build):
    gpus = h100s(3)
    gpus[0].uuid, gpus[1].uuid, gpus[2].uuid = "GPU-c", "GPU-b", "GPU-a"
    node, sandbox = build(gpus)
    sandbox.start()
    config = mps(
        defaultActiveThreadPercentage=50,
        defaultPinnedDeviceMemoryLimit="10Gi",
        defaultPerDevicePinnedMemoryLimit={"0": "1Gi", "GPU-c": "2Gi"},
        multiUser=True,
    )
    claim = sandbox.allocate("inference", "gpu-0", "gpu-1", "gpu-2", config=config)
    container = sandbox.prepare(claim)

    (_, pid, *arguments), *commands = daemon_log(container)
    assert arguments == ["GPU-a,GPU-b,GPU-c", "-f", "-multiuser-server"]
    assert commands == [
        ["set_default_active_thread_percentage", "50"],
        ["set_default_device_pinned_mem_limit", "0", "1024M"],
        ["set_default_device_pinned_mem_limit", "1", "10240M"],
        ["set_default_device_pinned_mem_limit", "2", "2048M"],
    ]
    assert "/dev/shm" in container.mounts
    assert modes(node) == [EXCLUSIVE] * 3

    sandbox.stop(signal.SIGKILL)
    sandbox.start()
    assert sandbox.prepare(claim) == container
    assert is_running(pid)
    assert len(daemon_log(container)) == 5

    os.kill(int(pid), signal.SIGKILL)
    sandbox.wait_for(lambda: daemon_log(container)[6:] == commands, "a second daemon's limits")
    successor = daemon_log(container)[5][1]
    sandbox.unprepare(claim)
    assert not is_running(successor)
    assert modes(node) == [0] * 3
    assert list(sandbox.data_dir.glob("mps/*")) == []


def test_a_second_supervisor_that_waits_for_the_first_still_stops_when_told(tmp_path):
    """As when a Deployment's new pod starts before the old one has ended."""
    with open(tmp_path / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with subprocess.Popen([sys.executable, *SUPERVISOR, tmp_path]) as supervisor:
            try:
                descriptors = Path(f"/proc/{supervisor.pid}/fd")
                wait_for(
                    lambda: lock.name in map(os.path.realpath, descriptors.iterdir()), "its turn"
                )
                supervisor.terminate()
                assert supervisor.wait(60) == 0
            finally:
                supervisor.kill()


def test_mps_on_a_partition_serves_that_instance_and_starts_afresh_after_a_reboot(build):
    node, sandbox = build(h100s(1))
    sandbox.start(DYNAMIC)
    claim = sandbox.allocate("divided", THREE_G, config=mps("MigDeviceConfig"))

    [(_, pid, *arguments)] = daemon_log(sandbox.prepare(claim))
    assert arguments == [uuid_of(hardware(node), hardware(node).instances[0]), "-f"]
    assert modes(node) == [0]

    sandbox.stop(signal.SIGKILL)
    node.reboot()
    sandbox.start(DYNAMIC)
    [(_, successor, *_)] = daemon_log(sandbox.prepare(claim))
    assert successor != pid

    sandbox.unprepare(claim)
    assert not is_running(successor)
    assert layout(node) is None


def test_case_29_mps_needs_no_shell_and_a_failed_start_gives_the_daemons_error(build):
    node, sandbox = build(h100s(1))
    assert list(node.driver_root.rglob("sh")) == []
    control = node.driver_root / "usr/bin/nvidia-cuda-mps-control"
    working = control.read_text()
    control.write_text("#!/bin/sh\necho 'Failed to initialize: out of memory' >&2\nexit 1\n")
    sandbox.start()
    claim = sandbox.allocate("server", "gpu-0", config=mps())

    assert "status 1: Failed to initialize: out of memory" in refusal(sandbox, claim)
    stray = mps(defaultPerDevicePinnedMemoryLimit={"1": "1Gi"})
    assert "names '1'" in refusal(sandbox, sandbox.allocate("stray", "gpu-0", config=stray))
    assert modes(node) == [0]
    assert list(sandbox.data_dir.glob("mps/*")) == []

    control.write_text(working)
    assert daemon_log(sandbox.prepare(claim))[0][0] == "start"
    sandbox.unprepare(claim)


@pytest.fixture
def in_a_pod(build):
    """Daemons run in Deployments, for which nothing here ever starts a pod."""
    node, sandbox = build(h100s(1))
    for program in ("mount", "umount"):
        node.put(f"sim/bin/{program}", "#!/bin/sh\n").chmod(0o755)
    sandbox.start("--image-name=gpu-dra")
    sandbox.wait_for_devices("gpu-0")
    return node, sandbox, sandbox.allocate("server", "gpu-0", config=mps())


def assert_set_and_restored_once(node, sandbox):
    sandbox.wait_for(
        lambda: not sandbox.api.objects.listing("deployments/default")["items"], "its end"
    )
    sandbox.wait_for(lambda: modes(node) == [0], "the compute mode")
    assert sandbox.log.count("setting the compute mode") == 2


def test_b8_a_pod_that_a_quota_refuses_fails_the_prepare_with_the_quotas_error(in_a_pod):
    node, sandbox, claim = in_a_pod
    objects = sandbox.api.objects
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota: no-pods"}
    with ThreadPoolExecutor() as pool:
        error = pool.submit(refusal, sandbox, claim)
        [made] = sandbox.wait_for(lambda: objects.listing("deployments/default")["items"], "it")
        objects.update("deployments/default", made | {"status": {"conditions": [failure]}})
    assert "exceeded quota: no-pods" in error.result()
    assert_set_and_restored_once(node, sandbox)


def test_b8_a_pod_that_never_starts_is_waited_for_once(in_a_pod):
    node, sandbox, claim = in_a_pod
    assert refusal(sandbox, claim, timeout=15).endswith("see its pod in the namespace default")
    assert_set_and_restored_once(node, sandbox)
