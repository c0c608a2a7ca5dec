"""Changes that another command, or another release, has left behind."""

import json
import signal

import pytest

from plugin.model.errors import PluginError
from plugin.sim.node import h100s
from tests.support.device_plugin import GPU, launch, uuids, wait_for_offer, wait_for_readyz
from tests.support.dividing import hardware, mps, sliced, wait_for_event
from tests.support.kinds import Scene
from tests.support.records import write_record
from tests.support.steps import Steps


def edit_record(path, edit):
    edit(record := json.loads(path.read_bytes())["record"])
    body = json.dumps(record).encode()
    write_record(path, body)


@pytest.mark.parametrize("namespace", [None, "gpu-dra"])
def test_b3_the_device_plugin_undoes_an_mps_daemon_from_before_a_reboot(build, namespace):
    node, sandbox = build(h100s(1))
    sandbox.start()
    sandbox.prepare(sandbox.allocate("server", "gpu-0", config=mps()))
    sandbox.stop(signal.SIGKILL)
    node.reboot()
    [path] = sandbox.data_dir.glob("gpus/*.json")
    edit_record(path, lambda record: record["changes"][-1].update(namespace=namespace))

    probes = launch(sandbox)
    wait_for_offer(sandbox, {GPU: uuids(node)})
    wait_for_readyz(sandbox, probes, 200)
    assert list(sandbox.data_dir.glob("mps/*")) == []
    assert "RolePending" not in probes.get("/readyz")[1]
    assert ("gpu-dra/mps-control-daemon-" in sandbox.log) == bool(namespace)


def test_b3_and_a_prepare_that_a_crash_has_cut_short(build):
    node, sandbox = build(h100s(1))
    steps = Steps(sandbox)
    sandbox.start()
    sandbox.wait_for_devices("gpu-0")
    claim = sandbox.allocate("job", "gpu-0", config=sliced("Long"))
    steps.kill_at(0)
    sandbox.prepare(claim)
    [last] = (
        n for n, step in enumerate(steps.taken(), 1) if step.startswith("leave") and "--set" in step
    )
    sandbox.unprepare(claim)
    steps.kill_at(last)
    with pytest.raises(Exception, match="UNAVAILABLE"):
        sandbox.prepare(claim)
    sandbox.stop(signal.SIGKILL)
    assert hardware(node).time_slice == 3

    launch(sandbox)
    wait_for_offer(sandbox, {GPU: uuids(node)})
    assert hardware(node).time_slice == 0


def test_b5_known_changes_are_undone_beside_an_unknown_one_which_is_kept_and_reported(build):
    scene = Scene(build, "on-demand")
    node, sandbox, address = scene.node, scene.sandbox, scene.address("on-demand")
    scene.start()
    sandbox.prepare(claim := scene.allocate("on-demand"))
    sandbox.stop(signal.SIGKILL)

    def add_unknown(record):
        common = {key: record["changes"][0][key] for key in ("boot_id", "claims", "done")}
        record["changes"].append({"kind": "FromTheFuture", "members": [1, 2], **common})

    edit_record(path := sandbox.data_dir / f"gpus/{address}.json", add_unknown)
    edit_record(
        next(sandbox.data_dir.glob("claims/*/*.json")), lambda r: add_unknown(r["records"][address])
    )
    scene.start()
    assert "'FromTheFuture'" in wait_for_event(sandbox, "UnknownChange")
    assert sandbox.prepare(claim).nodes
    sandbox.unprepare(claim)
    assert node.kernel.driver_of(address) == "nvidia"
    assert list(sandbox.data_dir.rglob("*.damaged")) == []
    [kept] = json.loads(path.read_bytes())["record"]["later_changes"]
    assert (kept["kind"], kept["members"], "claims" in kept) == ("FromTheFuture", [1, 2], False)

    sandbox.wait_for_devices()
    with pytest.raises(PluginError, match="run that release again, or reboot"):
        sandbox.prepare(sandbox.allocate("next", "gpu-0"))
    sandbox.stop()
    node.reboot()
    scene.start()
    sandbox.wait_for_devices("gpu-0")
    assert "FromTheFuture" in path.read_text()
