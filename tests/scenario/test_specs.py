"""What containers get, as the driver's layout varies and as it changes."""

import shutil
from contextlib import suppress

import pytest

from plugin.model.errors import PluginError
from plugin.sim.container import create_container
from plugin.sim.driver import install_files
from plugin.sim.node import DRIVER_VERSION
from tests.support.health import remove_device_file
from tests.support.traces import cdi_ids


def restarted_container(sandbox, ids):
    with suppress(LookupError):
        return create_container(sandbox.cdi_dir, ids)
    return None


def test_a_container_gets_its_own_gpu_and_the_whole_driver(running):
    node, sandbox = running
    for position in (0, 1):
        (node.kernel.device(node.addresses[position]) / f"drm/renderD{128 + position}").mkdir(
            parents=True
        )
        node.put(f"/dev/dri/renderD{128 + position}", "")
    container = sandbox.prepare(sandbox.allocate("job", "gpu-1"))

    control = {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"}
    assert set(container.nodes) == {f"/dev/{n}" for n in {"nvidia1", "dri/renderD129", *control}}
    assert container.env == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert container.mounts.keys() >= {
        "/usr/bin/nvidia-smi",
        "/usr/lib64/libcuda.so.1",
        "/usr/lib64/libnvidia-ml.so.1",
        "/usr/lib64/libnvcuvid.so.1",
        "/usr/lib64/vdpau/libvdpau_nvidia.so.1",
        "/usr/lib64/libGLX_nvidia.so.0",
        "/etc/vulkan/icd.d/nvidia_icd.json",
    }


@pytest.mark.parametrize("name", ["nvidia0", "nvidiactl"])
def test_a_device_file_that_has_just_gone_fails_the_next_prepare(build, name):
    node, sandbox = build()
    sandbox.start("--rescan-interval=3600")
    sandbox.prepare(claim := sandbox.allocate("job", "gpu-0"))
    sandbox.unprepare(claim)
    remove_device_file(node, name)
    with pytest.raises(PluginError, match=f"/dev/{name} does not exist"):
        sandbox.prepare(claim, timeout=3)


def test_case_16_gke_has_its_driver_in_one_tree_and_its_devices_in_another(build):
    node, sandbox = build()
    shutil.rmtree(node.driver_root)
    install_files(node.root / "mounted", DRIVER_VERSION, "/lib64", "/bin")
    sandbox.start(
        "--host-prefix=/",
        "--nvidia-driver-root=/home/kubernetes/bin/nvidia",
        f"--container-driver-root={node.root}/mounted",
    )
    cdi_ids(sandbox, sandbox.allocate("job", "gpu-0"))

    [spec] = (path.read_text() for path in sandbox.cdi_dir.iterdir())
    assert str(node.root) not in spec
    assert '"hostPath":"/dev/nvidia0"' in spec
    assert '"hostPath":"/home/kubernetes/bin/nvidia/bin/nvidia-smi"' in spec
    assert f'"hostPath":"/home/kubernetes/bin/nvidia/lib64/libcuda.so.{DRIVER_VERSION}"' in spec


@pytest.mark.parametrize(
    "folder",
    ["/usr/local/glibc/usr/lib", "/usr/lib/nvidia/tesla", "/opt/nvidia/lib64", "/nix/store/x/lib"],
)
def test_case_17_nvml_is_found_outside_the_linker_cache(build, folder):
    node, sandbox = build()
    install_files(node.root, DRIVER_VERSION, folder)
    (node.root / "run/opengl-driver").symlink_to("/nix/store/x")
    sandbox.start("--nvidia-driver-root=/")

    mounts = sandbox.prepare(sandbox.allocate("job", "gpu-0")).mounts
    assert mounts["/usr/lib64/libcuda.so.1"] == f"{node.root}{folder}/libcuda.so.{DRIVER_VERSION}"


def test_case_17_an_unknown_layout_needs_only_a_setting(build):
    node, sandbox = build()
    install_files(node.root, DRIVER_VERSION, "/srv/gpu")
    sandbox.start("--nvidia-driver-root=/")
    sandbox.wait_for_devices("gpu-vfio-2")
    assert "/usr/lib/nvidia/tesla" in sandbox.log and "--driver-library-path" in sandbox.log

    sandbox.stop()
    sandbox.start("--nvidia-driver-root=/", "--driver-library-path=/srv/gpu")
    sandbox.wait_for_devices("gpu-0", "gpu-1", "gpu-vfio-2")


def test_a_hook_is_used_once_the_host_has_one(running):
    node, sandbox = running
    assert sandbox.prepare(sandbox.allocate("before", "gpu-0")).hooks == []
    hook = node.put("/usr/local/nvidia/toolkit/nvidia-cdi-hook", "")
    hooks = sandbox.prepare(sandbox.allocate("after", "gpu-1")).hooks
    assert {entry["path"] for entry in hooks} == {str(hook)}


def test_specs_come_back_when_their_folder_is_wiped(running):
    _, sandbox = running
    ids = cdi_ids(sandbox, sandbox.allocate("job", "gpu-0"))
    before = create_container(sandbox.cdi_dir, ids)
    shutil.rmtree(sandbox.cdi_dir)
    assert sandbox.wait_for(lambda: restarted_container(sandbox, ids), "the spec") == before


def test_specs_follow_the_driver_as_it_goes_and_is_replaced(running):
    node, sandbox = running
    ids = cdi_ids(sandbox, sandbox.allocate("job", "gpu-0"))

    node.remove_driver()
    sandbox.wait_for(lambda: not any(sandbox.cdi_dir.iterdir()), "the stale spec to go")
    install_files(node.driver_root, "580.105.08")
    node.load_driver("580.105.08")

    container = sandbox.wait_for(lambda: restarted_container(sandbox, ids), "the new spec")
    assert container.mounts["/usr/lib64/libcuda.so.1"].endswith("libcuda.so.580.105.08")


def test_prepare_never_names_a_driver_file_that_has_just_gone(build):
    node, sandbox = build()
    sandbox.start("--rescan-interval=3600")
    icd = "/etc/vulkan/icd.d/nvidia_icd.json"
    assert icd in sandbox.prepare(sandbox.allocate("before", "gpu-0")).mounts
    (node.driver_root / "usr/share/vulkan/icd.d/nvidia_icd.json").unlink()
    assert icd not in sandbox.prepare(sandbox.allocate("after", "gpu-1")).mounts


def test_specs_follow_control_nodes_and_sockets(running):
    node, sandbox = running
    socket = node.put("/run/nvidia/driver/run/nvidia-persistenced/socket", "")
    (node.kernel.dev / "nvidia-modeset").unlink()
    ids = cdi_ids(sandbox, sandbox.allocate("job", "gpu-0"))
    assert str(socket) in create_container(sandbox.cdi_dir, ids).mounts.values()

    node.put("/dev/nvidia-modeset", "")
    socket.unlink()
    container = sandbox.wait_for(lambda: restarted_container(sandbox, ids), "the new spec")
    assert "/dev/nvidia-modeset" in container.nodes


def test_an_older_hook_is_not_asked_for_what_it_lacks(running):
    node, sandbox = running
    node.put("/usr/bin/nvidia-cdi-hook", "\x7fELF enable-cuda-compat")
    hooks = sandbox.prepare(sandbox.allocate("job", "gpu-0")).hooks
    names = [hook["args"][1] for hook in hooks]
    assert names == ["create-symlinks", "enable-cuda-compat", "update-ldcache"]
