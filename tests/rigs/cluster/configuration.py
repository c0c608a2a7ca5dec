"""Each component's configuration files and command line."""

import argparse
import resource
from pathlib import Path

from .layout import API_IP, CGROUP, NODE_IP, PAUSE_IMAGE, PKI, POD_CIDR, SERVICE_CIDR, STATE
from .shell import write


def write_admission_config() -> None:
    """As on GKE, a pod of a system priority class is refused unless a quota covers it."""
    critical = ["system-node-critical", "system-cluster-critical"]
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": critical}
    version = {"apiVersion": "apiserver.config.k8s.io/v1"}
    limited = [{"resource": "pods", "matchScopes": [scope]}]
    quota = version | {"kind": "ResourceQuotaConfiguration", "limitedResources": limited}
    plugins = [{"name": "ResourceQuota", "configuration": quota}]
    write(
        STATE / "admission.json", version | {"kind": "AdmissionConfiguration", "plugins": plugins}
    )


def write_node_config(tools: dict[str, Path]) -> None:
    ipam = {
        "type": "host-local",
        "subnet": POD_CIDR,
        "gateway": NODE_IP,
        "routes": [{"dst": SERVICE_CIDR}],
    }
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": ipam}
    write(STATE / "cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})

    write(
        STATE / "containerd.toml",
        f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
enable_cdi = true
cdi_spec_dirs = ["/etc/cdi", "/var/run/cdi"]
disable_apparmor = true
# Lowering an OOM score needs CAP_SYS_RESOURCE, which root does not have everywhere.
restrict_oom_score_adj = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{tools["conda"]}/lib/cni"
conf_dir = "{STATE}/cni"
""",
    )

    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": NODE_IP,
        "tlsCertFile": f"{PKI}/server.crt",
        "tlsPrivateKeyFile": f"{PKI}/server.key",
        "authentication": {"x509": {"clientCAFile": f"{PKI}/ca.crt"}},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": f"/{CGROUP}",
        "clusterDNS": [NODE_IP],  # nothing listens there, but without it every pod gets warnings
        "failCgroupV1": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "makeIPTablesUtilChains": False,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        # A full disk must cost neither pods nor images: there is nowhere to pull them from.
        "evictionHard": {
            "memory.available": "0%",
            "nodefs.available": "0%",
            "imagefs.available": "0%",
        },
        "imageGCHighThresholdPercent": 100,
    }
    write(STATE / "kubelet.json", kubelet)


def command_lines(args: argparse.Namespace) -> dict[str, list[str]]:
    """The command line of each component, in the order in which they start."""
    minor = int(args.kubernetes.split(".")[1])
    gates = {"DynamicResourceAllocation": "true"} if minor < 34 else {}
    gates |= args.feature_gates
    betas = {32: ["v1beta1"], 33: ["v1beta1", "v1beta2"]}.get(minor, [])
    apis = {f"resource.k8s.io/{version}": "true" for version in betas}
    if gates.get("DRADeviceTaints") == "true":  # DeviceTaintRule, which the scheduler then watches
        apis["resource.k8s.io/v1alpha3"] = "true"
    apis |= args.runtime_config

    def joined(switches: dict[str, str]) -> str:
        return ",".join(f"{name}={value}" for name, value in switches.items())

    common = [f"--feature-gates={joined(gates)}", f"--v={args.verbosity}"]
    controller = ["--leader-elect=false", "--secure-port=0", *common]
    commands = {
        "etcd": [
            "etcd",
            f"--data-dir={STATE}/etcd",
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
            "--listen-peer-urls=http://127.0.0.1:2380",
            "--unsafe-no-fsync",
        ],
        "apiserver": [
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--bind-address={API_IP}",
            "--secure-port=443",
            f"--service-cluster-ip-range={SERVICE_CIDR}",
            f"--tls-cert-file={PKI}/server.crt",
            f"--tls-private-key-file={PKI}/server.key",
            f"--client-ca-file={PKI}/ca.crt",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            f"--admission-control-config-file={STATE}/admission.json",
            "--enable-aggregator-routing",  # reaches webhooks at their pods, with no kube-proxy
            "--allow-privileged",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={PKI}/tokens.key",
            f"--service-account-signing-key-file={PKI}/tokens.key",
            f"--kubelet-certificate-authority={PKI}/ca.crt",
            f"--kubelet-client-certificate={PKI}/admin.crt",
            f"--kubelet-client-key={PKI}/admin.key",
            "--shutdown-watch-termination-grace-period=1s",
            f"--runtime-config={joined(apis)}",
            *common,
        ],
        "controller-manager": [
            "kube-controller-manager",
            f"--kubeconfig={STATE}/controller-manager.kubeconfig",
            "--use-service-account-credentials",
            f"--service-account-private-key-file={PKI}/tokens.key",
            f"--root-ca-file={PKI}/ca.crt",
            f"--flex-volume-plugin-dir={STATE}/volume-plugins",
            *controller,
        ],
        "scheduler": ["kube-scheduler", f"--kubeconfig={STATE}/scheduler.kubeconfig", *controller],
    }
    if args.control_plane_only:
        # Nodes made by a test send no heartbeats, and would be tainted as unreachable.
        commands["controller-manager"].append("--controllers=*,-node-lifecycle-controller")
        commands["apiserver"].append("--disable-admission-plugins=TaintNodesByCondition")
        return commands
    return commands | {
        "containerd": ["containerd", f"--config={STATE}/containerd.toml"],
        "kubelet": [
            "kubelet",
            f"--config={STATE}/kubelet.json",
            f"--kubeconfig={STATE}/kubelet.kubeconfig",
            f"--node-ip={NODE_IP}",
            *common,
        ],
    }
