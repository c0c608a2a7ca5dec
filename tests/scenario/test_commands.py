"""The commands for the person on call, beside a daemon that is running, stalled or absent."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

from plugin.sim.node import h100s
from plugin.sim.sandbox import NODE_NAME, opaque

LONG = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}


def as_json(sandbox, *argv, status=0):
    done = sandbox.run(*argv, "-o", "json")
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    return json.loads(done.stdout)


def as_text(sandbox, *argv, status=0):
    """With single spaces, and on one line."""
    done = sandbox.run(*argv)
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    print(done.stdout)
    assert max(map(len, done.stdout.splitlines())) <= 100
    return " ".join(done.stdout.split())


def failures(answer):
    return {f["check"]: f["message"] for f in answer["findings"] if f["status"] == "fail"}


def files(node):
    """All on the node but the simulator's own, and so also the daemon's records and specs."""
    paths = (p for p in node.root.rglob("*") if p.relative_to(node.root).parts[0] != "sim")
    stats = {path: path.lstat() for path in paths if path.name != "daemon.log"}
    return {path: (stat.st_ino, stat.st_mtime_ns) for path, stat in stats.items()}


def with_containerd(node, sandbox):
    info = {"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://2.0.1"}}}
    sandbox.api.objects.change("nodes", NODE_NAME, lambda stored: stored.update(info))
    node.put("/etc/containerd/config.toml", f'cdi_spec_dirs = ["{sandbox.cdi_dir}"]')


def test_they_show_the_node_and_change_nothing_whatever_the_daemon_does(build):
    node, sandbox = build(h100s(4, prebound=[3]))
    with_containerd(node, sandbox)
    (mig := node.mig(node.addresses[1])).set_mode(True)
    mig.create("3g.40gb", 0)
    roles = node.put("/roles.yaml", f"gpus: [{{select: '{node.addresses[2]}', exclude: true}}]")
    sandbox.environment["NODE_CONFIG"] = str(roles)
    sandbox.start()
    sandbox.prepare(sandbox.allocate("job", "gpu-0", config=[opaque("GpuConfig", sharing=LONG)]))
    sandbox.wait_for_devices("gpu-0", "gpu-1-mig-3g40gb-9-0", "gpu-vfio-3")
    sandbox.wait_for_condition("Ready")
    before, hardware = files(node), node.hardware.read()

    table = as_text(sandbox, "devices")
    assert "gpu-0 0000:1a:00.0 nvidia 20 0 dra healthy off default/job" in table
    assert "gpu-1 0000:3b:00.0 nvidia 21 0 dra healthy 1x3g.40gb -" in table
    assert "0000:4a:00.0 is not on offer: the node configuration excludes it" in table
    assert "gpu-vfio-3 0000:61:00.0 vfio-pci 23" in table
    assert "0 gpu-0 X " in as_text(sandbox, "devices", "--topology")
    table = as_text(sandbox, "claims")
    assert "default/job prepared job-pod gpu-0 (time-slicing)" in table
    assert "default/job gpu-0 (0000:1a:00.0): set the time slice back" in table
    assert "FAIL" not in as_text(sandbox, "doctor")
    gpus, claims = as_json(sandbox, "devices"), as_json(sandbox, "claims")
    assert gpus["live"] and claims["live"]
    assert {name for gpu in gpus["gpus"] for name in gpu["devices"]} == sandbox.devices().keys()

    def assert_same_without_the_daemon(advice):
        asked = [("devices", 0), ("claims", 0), ("doctor", 1)]
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda a: as_json(sandbox, a[0], status=a[1]), asked))
        assert answers[:2] == [gpus | {"live": False}, claims | {"live": False}]
        [(check, message)] = failures(answers[2]).items()
        assert check == "registration" and advice in message
        assert (files(node), node.hardware.read()) == (before, hardware)

    sandbox.process.send_signal(signal.SIGSTOP)
    assert_same_without_the_daemon("is running but does not answer")
    sandbox.stop(signal.SIGKILL)
    assert_same_without_the_daemon("start it")


def test_on_a_host_where_no_daemon_has_ever_run(build):
    node, sandbox = build(h100s(2), driver_version=None)
    with_containerd(node, sandbox)
    sandbox.api.denied = {"update resourceslices"}
    before = files(node)

    table = as_text(sandbox, "devices")
    assert "0000:1a:00.0 is not on offer: it is bound to no driver" in table
    assert "No daemon answers" in table
    failed = failures(as_json(sandbox, "doctor", status=1))
    assert failed.keys() == {"driver root", "registration", "RBAC"}
    assert "--nvidia-driver-root" in failed["driver root"]
    sandbox.api.stop()
    assert "API FAIL cannot reach the API server" in as_text(sandbox, "doctor", status=1)
    sandbox.api.start()
    assert "does not exist" in sandbox.run("health", "clear").stderr
    assert files(node) == before


def test_health_clear_with_a_daemon_a_stalled_one_and_none(build):
    node, sandbox = build(h100s(3))
    first, second, third = node.addresses
    sandbox.api.drops = {"taints"}
    sandbox.start("--rescan-interval=30")  # Faulty GPUs are probed that often.
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2")
    for address in node.addresses:
        node.kernel.log_xid(address, 48)
    sandbox.wait_for_devices()
    assert "XID 48" in failures(as_json(sandbox, "doctor", status=1))["GPUs"]

    refused = sandbox.run("health", "clear", "gpu-1", "gpu-9")
    assert refused.returncode == 1 and "no GPU 'gpu-9'" in refused.stderr
    cleared = sandbox.run("health", "clear", "-o", "json", "GPU-0").stdout
    assert json.loads(cleared) == {"cleared": [first]}
    sandbox.wait_for_devices("gpu-0")

    sandbox.process.send_signal(signal.SIGSTOP)
    before = files(node)
    assert "running but does not answer" in sandbox.run("health", "clear").stderr
    assert files(node) == before
    sandbox.stop(signal.SIGKILL)
    assert as_text(sandbox, "health", "clear") == f"Cleared {second}. Cleared {third}."
    sandbox.start()
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-2")
