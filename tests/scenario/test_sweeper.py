"""A claim that the kubelet never unprepares goes only on proof that it is gone and unused."""

import os
import shutil
import time

import pytest

from plugin.sim.objects import Refusal
from tests.support.kinds import Scene

CLAIMS = "resourceclaims/default"
SWEEP_SECONDS = 0.6


@pytest.fixture
def scene(build):
    scene = Scene(build, "dynamic-mig", "shared")
    scene.sandbox.environment["RESCAN_INTERVAL"] = str(SWEEP_SECONDS / 30)
    return scene


def prepared(scene, *names, kind="shared"):
    claims = [scene.allocate(kind, name) for name in names]
    for claim in claims:
        scene.sandbox.prepare(claim)
    return claims


def kept(sandbox, *claims):
    specs = " ".join(os.listdir(sandbox.cdi_dir))
    return {claim.name for claim in claims if claim.uid in specs}


def let_it_sweep(scene):
    """A sweep has ended when the one after it has removed a claim of its own."""
    sandbox = scene.sandbox
    for _ in range(2):
        [canary] = prepared(scene, "canary")
        sandbox.api.objects.delete(CLAIMS, "canary")
        sandbox.wait_for(lambda canary=canary: not kept(sandbox, canary), "a sweep")


def run_in_pod(scene, claim, pid, cgroup):
    stored = scene.sandbox.api.objects.get(CLAIMS, claim.name)
    uid = stored["status"]["reservedFor"][0]["uid"]
    return scene.node.put(f"proc/{pid}/cgroup", cgroup.format(uid, uid.replace("-", "_"))).parent


def test_claims_that_vanished_while_we_were_down_go_and_one_that_exists_stays(scene):
    sandbox, objects = scene.sandbox, scene.sandbox.api.objects
    scene.start()
    [exists] = prepared(scene, "exists")
    before = scene.state()
    prepared(scene, "deleted", kind="dynamic-mig")
    prepared(scene, "recreated", "deallocated")
    sandbox.stop()

    objects.delete(CLAIMS, "deleted")
    objects.delete(CLAIMS, "recreated")
    scene.allocate("shared", "recreated")
    objects.change(CLAIMS, "deallocated", lambda claim: claim["status"].clear())
    sandbox.device_manager.start()
    scene.start()

    scene.wait_for_state(before)
    let_it_sweep(scene)
    assert kept(sandbox, exists)


def test_a_claim_in_use_stays_and_costs_the_api_server_nothing(scene):
    sandbox, kubelet = scene.sandbox, scene.sandbox.device_manager
    scene.start()
    idle = scene.state()
    names = {"pod-listed", "claim-listed", "cgroupfs", "systemd"}
    claims = {claim.name: claim for claim in prepared(scene, *names)}
    kubelet.pods["pod-listed-pod"] = "example.com/nic", []
    kubelet.claims["a-later-pod"] = "claim-listed"
    processes = [
        run_in_pod(scene, claims["cgroupfs"], 71, "4:memory:/kubepods/burstable/pod{0}/c0ffee\n"),
        run_in_pod(scene, claims["systemd"], 72, "0::/kubepods.slice/kubepods-pod{1}.slice/c\n"),
    ]
    for name in names:
        sandbox.api.objects.delete(CLAIMS, name)
    sandbox.api.requests.clear()
    kubelet.start()

    let_it_sweep(scene)
    assert kept(sandbox, *claims.values()) == names
    assert [path for _, path in sandbox.api.requests if path.rpartition("/")[2] in names] == []

    kubelet.pods.clear()
    kubelet.claims.clear()
    for process in processes:
        shutil.rmtree(process)
    scene.wait_for_state(idle)


def test_silence_is_no_proof(scene):
    sandbox, kubelet = scene.sandbox, scene.sandbox.device_manager
    scene.start()
    [claim] = prepared(scene, "deleted")
    sandbox.api.objects.delete(CLAIMS, "deleted")

    def stays():
        time.sleep(2.5 * SWEEP_SECONDS)  # A sweep that stops early leaves no sign to wait for.
        return kept(sandbox, claim)

    assert stays(), "the kubelet has no socket"
    kubelet.pod_resources.path.touch()
    os.utime(kubelet.pod_resources.path, (0, 0))
    assert stays(), "the kubelet does not answer"
    kubelet.pod_resources.path.unlink()
    kubelet.pod_resources.start()
    assert stays(), "the kubelet has just started"

    kernel_thread = scene.node.root / "proc/2"
    hidden = kernel_thread.rename(scene.node.root / "hidden")
    os.utime(kubelet.pod_resources.path, (0, 0))
    assert stays(), "the host's processes are not visible"

    refused = []

    def refuse(_method, path):
        if path.endswith("/deleted"):
            refused.append(path)
            raise Refusal(403, "forbidden")

    sandbox.api.intercept = refuse
    hidden.rename(kernel_thread)
    sandbox.wait_for(lambda: len(refused) > 1, "two sweeps")
    assert kept(sandbox, claim), "the API server refuses"
    sandbox.api.stop()
    sandbox.api.intercept = lambda *_: None
    assert stays(), "the API server is down"

    sandbox.api.start()
    sandbox.wait_for(lambda: not kept(sandbox, claim), "the claim to go")


def reallocate(sandbox, claim, **fields):
    def edit(stored):
        stored["status"]["allocation"]["devices"]["results"][0].update(fields)

    sandbox.api.objects.change(CLAIMS, claim.name, edit)


def test_a_claim_that_was_allocated_again_lets_go_of_its_old_gpu(build):
    _, sandbox = build()
    sandbox.environment["RESCAN_INTERVAL"] = str(SWEEP_SECONDS / 30)
    sandbox.start()
    claim = sandbox.allocate("job", "gpu-0")
    sandbox.prepare(claim)

    reallocate(sandbox, claim, device="gpu-1")
    nodes = sandbox.prepare(claim).nodes
    assert "/dev/nvidia1" in nodes and "/dev/nvidia0" not in nodes
    other = sandbox.allocate("other", "gpu-0")
    assert "/dev/nvidia0" in sandbox.prepare(other).nodes

    reallocate(sandbox, claim, pool="another-node")
    sandbox.device_manager.start()
    sandbox.wait_for(lambda: kept(sandbox, claim, other) == {"other"}, "a sweep")
