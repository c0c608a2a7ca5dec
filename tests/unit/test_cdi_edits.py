import json

import pytest

from cdi.driver_files import MULTIARCH_DIR, scan_driver
from cdi.nvidia import device_nodes, driver_edits, shared_edits
from cdi.root import Root
from cdi.spec import VERSION, Device, Edits, Spec

DRIVER = "550.127.08"
ON_HOST = "/run/nvidia/driver"
HOOK = "/usr/bin/nvidia-cdi-hook"


@pytest.fixture
def root(tree):
    tree.driver("/opt/nvidia/lib64")
    tree.library("/opt/nvidia/lib64", "libnvidia-allocator", DRIVER)
    tree.put("/usr/bin/nvidia-smi")
    return Root(ON_HOST, str(tree.folder))


@pytest.mark.parametrize("hook", [None, HOOK])
def test_case_16_mounts_are_read_only_files_under_the_root_as_the_host_sees_it(tree, root, hook):
    edits = driver_edits(scan_driver(root), hook)
    targets = [mount.container_path for mount in edits.mounts]
    assert "/usr/bin/nvidia-smi" in targets
    assert len(set(targets)) == len(targets)
    for mount in edits.mounts:
        assert mount.host_path.startswith(f"{ON_HOST}/")
        assert tree.path(mount.host_path.removeprefix(ON_HOST)).is_file()
        assert "ro" in mount.options
    assert "NVIDIA_VISIBLE_DEVICES=void" in edits.env


@pytest.mark.parametrize("folder", [MULTIARCH_DIR, "/usr/lib64"])
def test_with_no_hook_each_loader_finds_libcuda_unaided(root, folder):
    edits = driver_edits(scan_driver(root), None)
    sources = {mount.container_path: mount.host_path for mount in edits.mounts}
    for name in ("libcuda.so", "libcuda.so.1", f"libcuda.so.{DRIVER}"):
        assert sources[f"{folder}/{name}"] == f"{ON_HOST}/opt/nvidia/lib64/libcuda.so.{DRIVER}"
    assert (edits.env, edits.hooks) == (("NVIDIA_VISIBLE_DEVICES=void",), ())


@pytest.mark.parametrize(
    ("hook", "program"),
    [(HOOK, ("nvidia-cdi-hook",)), ("/usr/bin/nvidia-ctk", ("nvidia-ctk", "hook"))],
)
def test_a_hook_makes_the_links_and_then_the_linker_cache(root, hook, program):
    hooks = driver_edits(scan_driver(root), hook).hooks
    at = len(program)
    assert {(h.hook_name, h.path, h.args[:at]) for h in hooks} == {
        ("createContainer", hook, program)
    }
    calls = {h.args[at]: h.args[at + 1 :] for h in hooks}
    assert list(calls).index("create-symlinks") < list(calls).index("update-ldcache")
    assert calls["update-ldcache"] == ("--folder", "/opt/nvidia/lib64")
    assert calls["enable-cuda-compat"] == ("--host-driver-version", DRIVER)
    assert set(calls["create-symlinks"][::2]) == {"--link"}
    assert set(calls["create-symlinks"][1::2]) >= {
        f"libcuda.so.{DRIVER}::/opt/nvidia/lib64/libcuda.so.1",
        f"../libnvidia-allocator.so.{DRIVER}::/opt/nvidia/lib64/gbm/nvidia-drm_gbm.so",
    }


def test_case_16_control_nodes_come_from_the_dev_root_and_sockets_from_the_drivers(tree, root):
    for path in ("/dev/nvidiactl", "/dev/nvidia0", "/var/run/nvidia-persistenced/socket"):
        tree.put(path)
    edits = shared_edits(root, tree.root)
    assert [node.host_path for node in edits.device_nodes] == ["/dev/nvidiactl"]
    [socket] = edits.mounts
    assert socket.host_path == f"{ON_HOST}/var/run/nvidia-persistenced/socket"
    assert socket.container_path == "/run/nvidia-persistenced/socket"
    assert "ro" not in socket.options


def test_a_spec_holds_only_fields_of_cdi_0_5(tree, root):
    tree.put("/dev/nvidia0")
    device = Device("0a-gpu-0", device_nodes(root, ["/dev/nvidia0", "/dev/dri/card9"]))
    node = {"path": "/dev/nvidia0", "hostPath": f"{ON_HOST}/dev/nvidia0", "fileMode": 0o666}
    assert json.loads(Spec(VERSION, "k8s.gpu.nvidia.com/claim", (device,)).encode()) == {
        "cdiVersion": "0.5.0",
        "kind": "k8s.gpu.nvidia.com/claim",
        "devices": [{"name": "0a-gpu-0", "containerEdits": {"deviceNodes": [node]}}],
    }


@pytest.mark.parametrize(
    ("kind", "names", "env", "message"),
    [
        ("claim", ["a"], ("A=1",), "not a valid CDI kind"),
        ("a.b/c", ["a/b"], ("A=1",), "not a valid CDI device name"),
        ("a.b/c", ["a"], (), "has no edits"),
        ("a.b/c", [], ("A=1",), "one or more devices"),
        ("a.b/c", ["a", "a"], ("A=1",), "distinct names"),
    ],
)
def test_a_spec_that_a_runtime_would_reject_cannot_be_built(kind, names, env, message):
    with pytest.raises(ValueError, match=message):
        Spec(VERSION, kind, tuple(Device(name, Edits(env)) for name in names))
