"""The daemon takes over from the Go driver under a running pod."""

import json
import os
import subprocess
import sys
from pathlib import Path

from plugin.sim.node import DRIVER_ROOT, DRIVER_VERSION
from tests.cluster.daemon import CDI_DIR, DATA_DIR, leftovers, wait_published
from tests.cluster.gpu_node import GPU_CLASS, operator_node, plugin_on
from tests.cluster.manifests import device_class, resource_claim, sleeping_pod
from tests.rigs.cluster.layout import DEBIAN_IMAGE
from tests.support import go_driver
from tests.support.real_driver import smi_output
from tests.support.waiting import wait_for


def ask(command):
    argv = [sys.executable, "-P", "-m", "plugin", command, "-o", "json"]
    answer = json.loads(subprocess.check_output(argv, env={"PATH": os.defpath}))
    assert answer["live"]
    return answer["gpus" if command == "devices" else command]


def container(kube):
    [status] = kube.get("pod", "job")["status"]["containerStatuses"]
    return status["containerID"] if "running" in status["state"] else None


def test_a_pod_of_the_go_driver_keeps_its_gpu_restarts_and_leaves_nothing(kube, tmp_path):
    with operator_node(tmp_path, gpus=2) as node:
        # The kubelet cannot tell who prepared the claim, since the CDI ids are the Go driver's.
        with plugin_on(node):
            wait_published(kube, node)
            pod = sleeping_pod("job", claims=["job"], image=DEBIAN_IMAGE)
            pod["spec"]["restartPolicy"] = "Always"
            api = kube.resource_api
            kube.apply(device_class(api, GPU_CLASS), resource_claim(api, "job", GPU_CLASS), pod)
            kube.wait_running("job")
        first = container(kube)

        stored = kube.get("resourceclaim", "job")
        [result] = stored["status"]["allocation"]["devices"]["results"]
        minor = int(result["device"].removeprefix("gpu-"))
        [gpu] = (g for a, g in node.hardware.read().gpus.items() if node.minor_of(a) == minor)
        device = go_driver.gpu(result["device"], gpu.uuid)
        claim = go_driver.GoClaim(stored["metadata"]["uid"], stored["status"], [device])
        [ours] = CDI_DIR.iterdir()
        [listed] = json.loads(ours.read_text())["devices"]
        assert [f"{go_driver.KIND}={listed['name']}"] == claim.cdi_ids
        ours.unlink()
        path = f"/dev/nvidia{minor}"
        edits = {"deviceNodes": [{"path": path, "hostPath": DRIVER_ROOT + path}]}
        theirs = claim.write_spec(CDI_DIR, edits)
        DATA_DIR.mkdir()
        written = go_driver.checkpoint([claim], go_driver.boot_id(Path("/")))
        (DATA_DIR / "checkpoint.json").write_bytes(written)

        with plugin_on(node) as daemon:
            daemon.wait_for_log(f"adopted the Go driver's claim {claim.uid}")
            wait_published(kube, node)
            assert container(kube) == first
            assert kube.exec("job", "nvidia-smi") == smi_output(DRIVER_VERSION, minor)
            assert [(c["state"], c["pods"]) for c in ask("claims")] == [("adopted", ["job"])]
            holders = {g["address"]: g["holders"] for g in ask("devices") if g["holders"]}
            assert holders == {gpu.address: [f"claim {claim.uid}"]}

            wait_for(lambda: not theirs.exists(), "our spec to take the place of the Go driver's")
            kube.kubectl("exec", "job", "--", "kill", "1", check=False)
            wait_for(lambda: container(kube) not in (None, first), "the container to restart")
            assert kube.exec("job", "nvidia-smi") == smi_output(DRIVER_VERSION, minor)

            kube.delete("pods", "job")
            assert leftovers() == []
            assert ask("claims") == []
            assert (DATA_DIR / "checkpoint.json").read_bytes() == written
