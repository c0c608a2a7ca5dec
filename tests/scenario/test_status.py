"""/readyz, the Node's condition and Events tell one story, and follow the node as it is."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from plugin.model.errors import PluginError
from plugin.sim.driver import install_files
from plugin.sim.node import h100s
from plugin.sim.objects import Refusal
from plugin.sim.sandbox import NODE_NAME
from tests.support.passthrough import vm_claim
from tests.support.probes import Probes


@pytest.fixture
def probes():
    return Probes()


def expect(sandbox, probes, reason):
    condition = sandbox.wait_for_condition(reason)
    code, body = probes.get("/readyz")
    assert (condition["status"], code) == (("True", 200) if reason == "Ready" else ("False", 503))
    if reason != "Ready":
        assert body.startswith(f"{reason}: ") and condition["message"].startswith(f"{reason}: ")
    return condition


def test_cases_13_and_18_the_driver_comes_goes_and_is_replaced(build, probes):
    node, sandbox = build(h100s(2), driver_version=None)
    sandbox.environment["RESCAN_INTERVAL"] = "0.5"
    sandbox.start(*probes.flags)
    assert "/run/nvidia/driver" in expect(sandbox, probes, "DriverMissing")["message"]
    assert probes.is_alive()

    for version in ("570.133.20", "580.105.08"):
        install_files(node.driver_root, version)
        node.load_driver(version)
        sandbox.wait_for_devices("gpu-0", "gpu-1")
        expect(sandbox, probes, "Ready")
        claim = sandbox.allocate(f"on-{version}", "gpu-0")
        mounts = sandbox.prepare(claim).mounts
        assert mounts["/usr/lib64/libcuda.so.1"].endswith(version)
        assert sandbox.devices()["gpu-0"]["driverVersion"] == version.replace(".08", ".8")

        node.remove_driver()  # This would hang if we held a GPU open.
        expect(sandbox, probes, "DriverMissing")
        sandbox.wait_for_devices()
        assert sandbox.kubelet.register() and probes.is_alive()
        sandbox.unprepare(claim)
    assert sandbox.events("DriverMissing") and sandbox.events("Ready")


def test_what_goes_missing_after_a_good_start_is_reported_until_it_is_back(build, probes):
    node, sandbox = build()
    config = node.put("/etc/roles/roles.yaml", "gpus: []")
    sandbox.start(*probes.flags, f"--node-config={config}", "--rescan-interval=3600")
    expect(sandbox, probes, "Ready")

    shutil.rmtree(config.parent)
    assert str(config) in expect(sandbox, probes, "ConfigMissing")["message"]
    node.put("/etc/roles/roles.yaml", "gpus: []")
    expect(sandbox, probes, "Ready")

    sandbox.kubelet.register(error="the driver's name is taken")
    assert "name is taken" in expect(sandbox, probes, "NotRegistered")["message"]
    sandbox.kubelet.register()
    expect(sandbox, probes, "Ready")

    def forbid_slices(method, path):
        if method == "POST" and "resourceslices" in path:
            raise Refusal(403, "no slices for you")

    sandbox.api.intercept = forbid_slices
    sandbox.api.objects.delete("resourceslices", sandbox.slices()[0]["metadata"]["name"])
    assert "no slices for you" in expect(sandbox, probes, "NotPublished")["message"]
    assert probes.metric("gpu_dra_publish_errors_total") >= 1
    sandbox.api.intercept = lambda *_: None
    expect(sandbox, probes, "Ready")


def test_one_bad_gpu_is_reported_and_the_node_stays_ready(build, probes):
    gpus = h100s(2)
    gpus[1].faults = {"*": "UNKNOWN"}
    _, sandbox = build(gpus)
    sandbox.start(*probes.flags)
    [event] = sandbox.wait_for(lambda: sandbox.events("GpuUnavailable"), "an Event")
    assert gpus[1].address in event and event in expect(sandbox, probes, "Ready")["message"]
    available = [probes.metric("gpu_dra_gpu_available", address=gpu.address) for gpu in gpus]
    assert available == [1, 0] and probes.metric("gpu_dra_ready") == 1


def test_a_condition_that_someone_removes_comes_back(running):
    _, sandbox = running
    sandbox.wait_for_condition("Ready")
    sandbox.api.objects.change("nodes", NODE_NAME, lambda node: node.pop("status"))
    assert sandbox.wait_for_condition("Ready")["lastTransitionTime"]


def test_sigterm_finishes_calls_in_flight_and_turns_the_condition_unknown(running):
    _, sandbox = running
    sandbox.wait_for_condition("Ready")
    claim, slices = sandbox.allocate("job", "gpu-0"), sandbox.slices()
    asked, go_on = threading.Event(), threading.Event()
    sandbox.api.intercept = lambda _, path: "resourceclaims" in path and (asked.set(), go_on.wait())
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sandbox.prepare, claim)
        assert asked.wait(60)
        sandbox.process.send_signal(signal.SIGTERM)
        assert sandbox.wait_for_condition("Stopped")["status"] == "Unknown"
        go_on.set()
        assert "/dev/nvidia0" in call.result().nodes
    assert sandbox.process.wait(60) == 0
    assert sandbox.slices() == slices and len(list(sandbox.cdi_dir.iterdir())) == 1


def test_what_rbac_forbids_is_skipped_with_one_line(build, probes):
    node, sandbox = build(h100s(1))

    def operator_rbac(method, path):
        if path.endswith(("/status", "/events")):
            raise Refusal(403, "forbidden")

    sandbox.api.intercept = operator_rbac
    sandbox.start(*probes.flags)
    sandbox.wait_for(lambda: "nodes/status is forbidden" in sandbox.log, "the log line")
    node.remove_driver()
    sandbox.wait_for(lambda: "events is forbidden" in sandbox.log, "the log line")
    sandbox.wait_for(lambda: probes.get("/readyz")[0] == 503, "/readyz to say so")
    assert sandbox.stop() == 0
    assert sandbox.log.count("is forbidden, so") == 2


def test_a_second_instance_waits_alive_and_then_takes_over(running, probes):
    _, sandbox = running
    claim = sandbox.allocate("job", "gpu-0")
    container = sandbox.prepare(claim)
    sandbox.wait_for_condition("Ready")
    second = sandbox.launch(*probes.flags)
    try:
        sandbox.wait_for(lambda: "AnotherInstance" in probes.get("/readyz")[1], "it to wait")
        assert probes.is_alive() and sandbox.condition()["reason"] == "Ready"
        sandbox.stop(signal.SIGKILL)
    finally:
        sandbox.stop()
        sandbox.process = second
    sandbox.wait_for(sandbox.kubelet.register, "registration")
    assert sandbox.prepare(claim) == container
    sandbox.wait_for(lambda: probes.get("/readyz")[0] == 200, "readiness")


def test_metrics_count_claims_errors_and_rebinds(build, probes):
    _, sandbox = build()
    sandbox.start(*probes.flags, "--passthrough=on-demand")
    sandbox.prepare(vm_claim(sandbox, "gpu-1"))
    sandbox.prepare(vm_claim(sandbox, "gpu-vfio-2", name="prebound"))
    with pytest.raises(PluginError):
        sandbox.prepare(sandbox.allocate("job", "gpu-9"))

    prepare = {"driver": "gpu.nvidia.com", "operation": "prepare"}
    assert probes.metric("nvidia_dra_requests_total", **prepare) == 3
    assert probes.metric("nvidia_dra_request_duration_seconds_bucket", le="12.8", **prepare) >= 1
    assert probes.metric("nvidia_dra_node_prepare_errors_total") == 1
    assert probes.metric("nvidia_dra_prepared_devices", node=NODE_NAME, device_type="vfio") == 1
    assert probes.metric("gpu_dra_rebinds_total", result="done") == 2
    assert probes.get("/other")[0] == 404
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        probes.is_alive("other")
