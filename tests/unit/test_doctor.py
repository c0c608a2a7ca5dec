"""Each check of `gpu-dra doctor`, passing and failing."""

import socket
from pathlib import Path

import pytest

from plugin.cli.doctor import _with_advice
from plugin.doctor import node
from plugin.doctor.cluster import check_api, check_rbac
from plugin.doctor.runtime import check_cdi
from plugin.kube.api import Api, ApiError, ApiUnavailable, Throttle
from plugin.kubelet.pod_resources import PodResources
from plugin.model.report import DriverReport
from plugin.model.roles import Role
from plugin.sim.apiserver import ApiServer
from tests.support.reports import gpu_report, node_report

ON_DEMAND = Role(passthrough="on-demand")


def check_node(report, data_dir=Path("/nonexistent")):
    checks = (node.check_driver, node.check_gpus, node.check_iommu, node.check_state)
    return [f for check in checks for f in check(report)] + [*node.check_kubelet(report, data_dir)]


def faults(findings):
    return [f"{f.check} {f.status}: {f.message}" for f in findings if f.status in ("warn", "fail")]


def assert_only(findings, start, part=""):
    [fault] = faults(findings)
    assert fault.startswith(start) and part in fault


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """The resources that the kubelet has from device plugins."""
    resources = set()
    monkeypatch.setattr(PodResources, "served_resources", lambda _self: resources)
    return resources


def test_a_healthy_node_passes_every_check():
    findings = check_node(node_report(gpus=[gpu_report(), gpu_report(1, ON_DEMAND)]))
    assert {finding.status for finding in findings} == {"ok"}
    assert len(findings) == 10


def test_gpus_are_not_called_fine_while_the_driver_is_missing():
    findings = check_node(node_report("DriverMissing", driver=None))
    assert [finding.status for finding in findings if finding.check == "GPUs"] == ["skip"]


@pytest.mark.parametrize(
    ("reasons", "outcome"),
    [
        ("DriverMissing", "kernel module fail"),
        ("NoGpus UnsupportedPlatform GpuUnhealthy GpuUnavailable", "GPUs fail"),
        ("ResetNeeded InstanceUnusable KernelLogUnreadable", "GPUs warn"),
        ("NotRegistered SpecNotWritten", "registration fail"),
        ("RivalPlugin", "rival plugin fail"),
        ("StateDamaged StateNotSaved CheckpointDamaged ClaimNotAdopted", "state fail"),
        ("ClaimDegraded", "state fail"),
        ("ConfigMissing ConfigInvalid", "configuration fail"),
        ("SelectorUnmatched ConfigKeyIgnored RolePending PortUnavailable", "configuration warn"),
    ],
)
def test_the_daemons_problems_are_findings(reasons, outcome):
    expected = [f"{outcome}: {reason} happened" for reason in reasons.split()]
    assert faults(check_node(node_report(*reasons.split()))) == expected


@pytest.mark.parametrize(
    ("report", "outcome", "advice"),
    [
        (node_report("DriverMissing", driver=None), "driver root fail", "DriverMissing"),
        (node_report(module_version="550.9"), "kernel module fail", "550.9, but the libraries"),
        (
            node_report(driver=DriverReport("/", "570.1.2", ["/dev/nvidia-uvm"])),
            "device nodes fail: /dev/nvidia-uvm",
            "nvidia-modprobe",
        ),
        (node_report(gpus=[gpu_report(iommu_group=None)]), "IOMMU warn", "intel_iommu=on"),
        (
            node_report(gpus=[gpu_report(0, ON_DEMAND, passthrough_obstacle="enable ACS")]),
            "IOMMU fail: 0000:01:00.0",
            "enable ACS",
        ),
        (
            node_report(gpus=[gpu_report(driver="vfio-pci", passthrough_obstacle="enable ACS")]),
            "IOMMU fail",
            "enable ACS",
        ),
        (node_report(gpus=[gpu_report(stuck=["bind it"])]), "stuck changes fail", "reboot"),
        (node_report(live=False), "registration fail", "start it"),
    ],
)
def test_a_fault_is_one_finding_that_says_what_to_do(report, outcome, advice):
    assert_only(check_node(report), outcome, advice)


@pytest.mark.parametrize(
    "report",
    [
        node_report(driver=None, module_version=None, gpus=[gpu_report(driver="vfio-pci")]),
        node_report(gpus=[gpu_report(0, Role(passthrough="never"), iommu_group=None)]),
        node_report(
            gpus=[gpu_report(0, Role(exclude=True), driver="vfio-pci", passthrough_obstacle="x")]
        ),
    ],
)
def test_what_no_gpu_needs_is_no_fault(report):
    assert faults(check_node(report)) == []


def test_a_device_plugin_is_a_rival_unless_it_is_us(served):
    served.add("nvidia.com/gpu")
    assert_only(check_node(node_report()), "rival plugin fail", "stop it")
    assert not faults(check_node(node_report(gpus=[gpu_report(0, Role(api="device-plugin"))])))


def test_whoever_serves_our_socket_is_a_rival_unless_it_is_a_stalled_daemon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server("dra.sock", family=socket.AF_UNIX):
        assert "stop that plugin" in faults(check_node(node_report(live=False), Path()))[1]
        with socket.create_server("ctl.sock", family=socket.AF_UNIX):
            findings = check_node(node_report(live=False), Path())
    assert_only(findings, "registration fail", "running but does not answer")


CONTAINERD, K3S = "/etc/containerd/config.toml", "/var/lib/rancher/k3s/agent/etc/containerd"
CRI = '[plugins."io.containerd.grpc.v1.cri"]\n'
ON, OFF = f"{CRI}enable_cdi = true\n", f"{CRI}enable_cdi = false\n"


@pytest.mark.parametrize(
    ("runtime", "files", "status", "words"),
    [
        ("containerd://2.0.1", {}, "ok", "reads specs in /var/run/cdi"),
        ("containerd://2.0.1", {CONTAINERD: OFF}, "fail", f"enable_cdi = true in {CONTAINERD}"),
        ("containerd://1.7.24", {CONTAINERD: ""}, "fail", "has CDI off"),
        ("containerd://1.7.24", {}, "warn", "in no usual place"),
        ("containerd://1.7.24", {CONTAINERD: ON}, "ok", ""),
        ("containerd://1.6.9", {CONTAINERD: ON}, "fail", "too old"),
        ("containerd://1.7.2-k3s1", {f"{K3S}/config.toml": ON, CONTAINERD: OFF}, "ok", ""),
        (
            "containerd://1.7.24",
            {CONTAINERD: 'imports = ["d/*.toml"]', "/etc/containerd/d/nvidia.toml": ON},
            "ok",
            "",
        ),
        ("containerd://2.1.0", {CONTAINERD: f'{CRI}cdi_spec_dirs = ["/run/cdi/"]'}, "ok", ""),
        ("containerd://2.1.0", {CONTAINERD: f'{CRI}cdi_spec_dirs = ["/x"]'}, "fail", "--cdi-root"),
        ("containerd://2.1.0", {CONTAINERD: "[oops"}, "warn", "cannot read"),
        ("containerd://2.1.0", {CONTAINERD: "imports = [1]"}, "warn", "cannot read"),
        ("containerd://2.1.0", {CONTAINERD: "cdi_spec_dirs = 1"}, "warn", "cannot read"),
        ("cri-o://1.31.0", {}, "ok", ""),
        ("cri-o://1.31.0", {"/etc/crio/crio.conf.d/9": 'cdi_spec_dirs = ["/x"]'}, "fail", "/x"),
        ("docker://27.0", {}, "warn", "cannot tell for docker"),
        (None, {CONTAINERD: ""}, "warn", "before 2.0"),
        (None, {CONTAINERD: "version = 3"}, "ok", ""),
    ],
)
def test_cdi_in_the_runtime(tree, runtime, files, status, words):
    for path, text in files.items():
        tree.put(path, text.encode())
    finding = check_cdi(tree.root, "/var/run/cdi", runtime)
    assert finding.status == status
    assert words in finding.message


def test_an_unusual_cdi_folder_only_warns_if_containerds_file_is_not_found(tree):
    assert check_cdi(tree.root, "/data/cdi", "containerd://2.1.0").status == "warn"


@pytest.fixture
def cluster(tmp_path):
    server = ApiServer()
    server.write_kubeconfig(tmp_path / "config")
    yield server, Api(str(tmp_path / "config"), Throttle())
    server.stop()


@pytest.mark.parametrize(
    ("error", "added"),
    [
        (ApiUnavailable("cannot reach it"), "; check the network and our credentials"),
        (ApiError("it answered 403: no; never", 403), "; check the network and our credentials"),
        (ApiError("no API credentials; set --kubeconfig"), ""),
    ],
)
def test_an_api_failure_has_one_piece_of_advice(error, added):
    assert _with_advice(error) == f"{error}{added}"


def test_the_api_version(cluster):
    server, api = cluster
    server.version = "v1beta1"
    assert next(check_api(api, node_report())).message == "it serves resource.k8s.io/v1beta1"
    assert_only(check_api(api, node_report("NotPublished")), "API fail")
    server.version = "v1alpha3"
    with pytest.raises(ApiError, match=r"use Kubernetes 1\.34"):
        list(check_api(api, node_report()))


@pytest.mark.parametrize(
    ("role", "field", "gate"),
    [
        (Role(mig="dynamic"), "consumesCounters", "DRAPartitionableDevices"),
        (Role(shares="4"), "allowMultipleAllocations", "DRAConsumableCapacity"),
    ],
)
def test_a_gate_that_is_off_fails_only_if_a_role_needs_it(cluster, role, field, gate):
    server, api = cluster
    needy = node_report(gpus=[gpu_report(0, role)])
    assert faults(check_api(api, needy)) == []
    server.drops = {field}
    assert_only(check_api(api, needy), "gates fail", gate)
    *_, gates = check_api(api, node_report())
    assert gates.status == "ok" and f"{gate} off" in gates.message
    assert server.objects.listing("resourceslices")["items"] == []


def test_rights_that_we_need_fail_and_others_warn(cluster):
    server, api = cluster
    server.denied = {"create deployments"}
    assert faults(check_rbac(api, node_report())) == []
    assert_only(check_rbac(api, node_report(setup={"mps_namespace": "gpu"})), "RBAC warn", "MPS")
    server.denied = {"create events"}
    assert_only(check_rbac(api, node_report()), "RBAC warn", "create events")
    server.denied = {"get resourceclaims"}
    assert_only(check_rbac(api, node_report()), "RBAC fail", "ClusterRole")
