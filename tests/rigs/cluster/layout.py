"""The paths, names and addresses of one cluster."""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from .shell import Failure

STATE = Path(os.environ.get("CLUSTER_STATE") or "/var/tmp/k8s-test-cluster").resolve()
CACHE = Path(os.environ.get("CLUSTER_CACHE") or Path.home() / ".cache/k8s-test-cluster").resolve()
SETTINGS = STATE / "cluster.json"  # also marks STATE as a directory that `down` may delete
PKI = STATE / "pki"
SCRATCH = Path("/run/k8s-test-cluster")  # exists only inside a cluster

REPOSITORY = Path(__file__).resolve().parents[3]
MODULE = [sys.executable, "-m", __package__]
SELF = ["env", f"--chdir={REPOSITORY}", *MODULE]  # this rig, from any directory

# These addresses exist only in the cluster's network namespace, which has no way out.
NODE_NAME = "test-node"
NODE_IP = "10.244.0.1"
POD_CIDR = "10.244.0.0/24"
SERVICE_CIDR = "10.96.0.0/24"
API_IP = "10.96.0.1"  # the ClusterIP of the `kubernetes` Service, so pods need no kube-proxy

PAUSE_IMAGE = "localhost/pause:local"
BUSYBOX_IMAGE = "localhost/busybox:local"
DEBIAN_IMAGE = "localhost/debian:local"
REDHAT_IMAGE = "localhost/redhat:local"
PRODUCT_IMAGE = "localhost/gpu-dra:local"

CGROUP = "k8s-test-" + hashlib.sha256(os.fsencode(STATE)).hexdigest()[:12]

CONTROL_PLANE = ["etcd", "apiserver", "controller-manager", "scheduler"]
NODE = ["containerd", "kubelet"]
PRIVATE_DIRS = ["/dev", "/etc", "/run", "/var/lib", "/var/log"]


def settings() -> dict[str, Any]:
    if not SETTINGS.exists():
        raise Failure(f"no cluster in {STATE}; run `up` first")
    return dict(json.loads(SETTINGS.read_text()))
