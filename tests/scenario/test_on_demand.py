"""On-demand switching, in the situations that only the simulator can set up."""

import platform
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from plugin.model.claim import ON_DEMAND_CLASS
from plugin.model.errors import PluginError
from plugin.sim.hardware import SimGpu
from plugin.sim.kernel import BRIDGE_CLASS
from plugin.sim.node import h100s
from plugin.sim.sandbox import opaque
from tests.support.health import nvml_calls
from tests.support.traces import leftovers

ON_DEMAND = "--passthrough=on-demand"


@pytest.fixture
def start(build):
    def start(gpus=None):
        node, sandbox = build(gpus or h100s(2))
        sandbox.start(ON_DEMAND)
        sandbox.wait_for_devices(*(f"gpu-{n}" for n in range(len(node.addresses))))
        return node, sandbox

    return start


def vm(sandbox, *devices, name="vm"):
    return sandbox.allocate(name, *devices, device_class=ON_DEMAND_CLASS)


def drivers(node):
    return [node.kernel.driver_of(address) for address in node.addresses]


@pytest.mark.parametrize(
    ("asks", "driver"),
    [
        ({"device_class": ON_DEMAND_CLASS}, "vfio-pci"),
        ({"config": [opaque("VfioDeviceConfig", "gpu")]}, "vfio-pci"),
        ({"config": [opaque("VfioDeviceConfig", source="FromClass")]}, "nvidia"),
        ({"config": [opaque("VfioDeviceConfig", "another")]}, "nvidia"),
        ({"device_class": ON_DEMAND_CLASS, "admin": True}, "nvidia"),
    ],
)
def test_only_its_own_request_switches_a_gpu(start, asks, driver):
    node, sandbox = start()
    nodes = sandbox.prepare(sandbox.allocate("claim", "gpu-0", **asks)).nodes
    assert drivers(node) == [driver, "nvidia"]
    assert ("/dev/vfio/20" if driver == "vfio-pci" else "/dev/nvidia0") in nodes


def test_a_gpu_without_the_role_is_not_switched(running):
    node, sandbox = running
    with pytest.raises(PluginError, match=r"gpu-0 .* set `passthrough: on-demand`"):
        sandbox.prepare(vm(sandbox, "gpu-0"))
    assert node.hardware.logged("writes") == leftovers(sandbox) == []


def test_the_slices_do_not_change_over_a_switch_and_back(start):
    _, sandbox = start()
    before = sandbox.slices()
    claim = vm(sandbox, "gpu-0")
    sandbox.prepare(claim)
    sandbox.unprepare(claim)
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes
    assert sandbox.slices() == before


@pytest.mark.parametrize("keeper", ["daemon", "kernel"])
def test_case_4_persistence_goes_off_for_each_claimed_gpu_and_comes_back(start, keeper):
    gpus = h100s(4)
    for gpu in gpus[:3]:
        gpu.persistence = keeper
    node, sandbox = start(gpus)

    def persistent():
        return [gpu.persistence != "off" for gpu in node.hardware.read().gpus.values()]

    claims = [vm(sandbox, f"gpu-{n}", name=f"vm-{n}") for n in (0, 1, 3)]
    sandbox.prepare(claims[0])
    assert persistent() == [False, True, True, False]
    for claim in claims[1:]:
        sandbox.prepare(claim)
    for claim in reversed(claims):
        sandbox.unprepare(claim)
    assert drivers(node) == ["nvidia"] * 4
    assert persistent() == [True, True, True, False]


def test_the_kernels_flag_serves_if_persistenced_does_not_take_a_gpu_back(start):
    [gpu] = h100s(1)
    gpu.persistence = "daemon"
    node, sandbox = start([gpu])
    sandbox.prepare(claim := vm(sandbox, "gpu-0"))
    with node.hardware.edit() as state:
        state.persistenced_gpus = []  # It was restarted while the GPU was away.
    sandbox.unprepare(claim)
    assert node.hardware.read().gpus[gpu.address].persistence == "kernel"


def test_a_shared_worker_stays_away_from_a_gpu_that_is_being_switched(build):
    node, sandbox = build(h100s(2))
    moved, used = node.addresses
    with node.hardware.edit() as state:
        state.privileged = False
    sandbox.start(ON_DEMAND)
    sandbox.prepare(sandbox.allocate("job", "gpu-1"))
    sandbox.wait_for(lambda: nvml_calls(node, "watch", used), "a watcher")

    node.kernel.inject("block_remove", moved)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(sandbox.prepare, vm(sandbox, "gpu-0"))
        sandbox.wait_for(lambda: node.kernel.blocked, "the unbind")
        time.sleep(1)  # Nothing shows the watcher's tries to come back.
        node.kernel.inject("block_remove")
        answer.result()
    assert drivers(node) == ["vfio-pci", "nvidia"]
    sandbox.wait_for(lambda: nvml_calls(node, "watch", used) == 2, "the watcher's return")


def test_case_6_the_card_moves_and_the_bridge_stays(build):
    node, sandbox = build([SimGpu(address="0000:86:00.0", audio=True)])
    bridge = "0000:85:00.0"
    node.kernel.add_function(bridge, pci_class=BRIDGE_CLASS, device_id=1, vendor=0x8086, group=20)
    node.rebind(bridge, "pcieport")
    sandbox.start(ON_DEMAND)
    functions = (bridge, "0000:86:00.0", "0000:86:00.1")

    sandbox.prepare(claim := vm(sandbox, "gpu-0"))
    assert list(map(node.kernel.driver_of, functions)) == ["pcieport", "vfio-pci", "vfio-pci"]
    sandbox.unprepare(claim)
    assert list(map(node.kernel.driver_of, functions)) == ["pcieport", "nvidia", "snd_hda_intel"]
    assert not any(bridge in line for line in node.hardware.logged("writes"))


def test_case_7_a_variant_driver_is_preferred_and_bound_by_its_sysfs_name(start):
    node, sandbox = start([SimGpu(address="0008:01:00.0")])
    node.put(
        f"/lib/modules/{platform.release()}/modules.alias",
        "alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci\n"
        "alias vfio_pci:v000015B3d0000101Esv*sd*bc*sc*i* mlx5_vfio_pci\n"
        "alias vfio_pci:v000010DEd00002330sv*sd*bc*sc*i* nvgrace-gpu-vfio-pci\n",
    )
    sandbox.prepare(vm(sandbox, "gpu-0"))
    assert node.kernel.driver_of("0008:01:00.0") == "nvgrace_gpu_vfio_pci"
    assert node.hardware.logged("programs") == ["modprobe nvgrace-gpu-vfio-pci"]


def enable_sriov(node):
    (node.kernel.device(node.addresses[1]) / "virtfn0").symlink_to("elsewhere")


def enable_mig(node):
    with node.hardware.edit() as state:
        state.gpus[node.addresses[1]].mig_enabled = True


def enable_modeset(node):
    node.put("/sys/module/nvidia_drm/parameters/modeset", "Y\n")
    (node.kernel.device(node.addresses[1]) / "drm/card1").mkdir(parents=True)


def hide_processes(node):
    shutil.rmtree(node.root / "proc/2")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (enable_sriov, "SR-IOV"),
        (enable_mig, "MIG mode"),
        (enable_modeset, "nvidia_drm"),
        (hide_processes, "are not visible"),
    ],
)
def test_one_unfit_gpu_keeps_all_of_a_claims_gpus_untouched(start, change, reason):
    node, sandbox = start()
    change(node)
    with pytest.raises(PluginError, match=reason):
        sandbox.prepare(vm(sandbox, "gpu-0", "gpu-1"))
    assert node.hardware.logged("writes") == leftovers(sandbox) == []


def test_nothing_is_touched_unless_the_record_is_on_disk(start):
    node, sandbox = start()
    (sandbox.data_dir / f"gpus/{node.addresses[0]}.json.gpu-dra-tmp").mkdir()
    with pytest.raises(PluginError, match="cannot write"):
        sandbox.prepare(vm(sandbox, "gpu-0"))
    assert node.hardware.logged("writes") == []


def test_an_admin_claim_gets_no_node_of_a_switched_gpu_and_no_error(start):
    _, sandbox = start()
    monitor = sandbox.allocate("monitor", "gpu-0", "gpu-1", admin=True)
    sandbox.prepare(monitor)
    sandbox.prepare(claim := vm(sandbox, "gpu-0"))

    nodes = sandbox.prepare(monitor).nodes
    assert "/dev/nvidia1" in nodes and not {"/dev/nvidia0", "/dev/vfio/20"} & set(nodes)
    sandbox.unprepare(claim)
    assert "/dev/nvidia0" in sandbox.prepare(monitor).nodes


@pytest.mark.parametrize("damaged", ["claims/*/*.json", "gpus/*.json"])
def test_either_record_is_enough_to_keep_a_vms_gpu_and_give_it_back(start, damaged):
    node, sandbox = start()
    launcher = sandbox.prepare(claim := vm(sandbox, "gpu-0"))
    sandbox.stop(signal.SIGKILL)
    for path in sandbox.data_dir.glob(damaged):
        path.write_text("")
    sandbox.start(ON_DEMAND)

    with pytest.raises(PluginError, match="still"):
        sandbox.prepare(sandbox.allocate("rival", "gpu-0"), timeout=3)
    assert sandbox.prepare(claim) == launcher
    sandbox.wait_for_devices("gpu-0", "gpu-1")
    assert len(node.hardware.logged("writes")) == 3
    sandbox.unprepare(claim)
    assert drivers(node) == ["nvidia", "nvidia"]


def test_with_both_records_damaged_the_gpu_is_neither_offered_nor_touched(start):
    node, sandbox = start()
    sandbox.prepare(claim := vm(sandbox, "gpu-0"))
    sandbox.stop(signal.SIGKILL)
    for path in sandbox.data_dir.glob("[cg]*/**/*.json"):
        path.write_text("")
    uuid = node.hardware.read().gpus[node.addresses[0]].uuid
    roles = node.put("/etc/roles.yaml", f"gpus: [{{select: {uuid}, passthrough: on-demand}}]")
    sandbox.start(f"--node-config={roles}")

    sandbox.wait_for_devices("gpu-1")
    sandbox.unprepare(claim)
    assert drivers(node) == ["vfio-pci", "nvidia"]
    node.rebind(node.addresses[0], "nvidia")
    sandbox.wait_for_devices("gpu-0", "gpu-1")


def test_a_binding_that_someone_else_made_meanwhile_is_left_alone(start):
    node, sandbox = start()
    sandbox.prepare(claim := vm(sandbox, "gpu-0"))
    node.rebind(node.addresses[0], "nvgrace_gpu_vfio_pci")
    sandbox.unprepare(claim)
    assert drivers(node) == ["nvgrace_gpu_vfio_pci", "nvidia"]
    assert len(node.hardware.logged("writes")) == 3


def test_a_gpu_released_while_the_driver_is_away_is_ready_for_its_return(start):
    node, sandbox = start()
    sandbox.prepare(claim := vm(sandbox, "gpu-0"))
    node.remove_driver()
    sandbox.unprepare(claim)
    assert (drivers(node)[0], node.kernel.override_of(node.addresses[0])) == (None, None)


def test_a_switch_from_before_a_reboot_is_not_undone(start):
    node, sandbox = start()
    sandbox.prepare(claim := vm(sandbox, "gpu-0"))
    sandbox.stop(signal.SIGKILL)
    node.new_boot_id()  # And this time the administrator has it on vfio-pci from boot.
    sandbox.start(ON_DEMAND)

    sandbox.wait_for_devices("gpu-vfio-0", "gpu-1")
    sandbox.unprepare(claim)
    assert drivers(node) == ["vfio-pci", "nvidia"]


def test_our_binding_is_undone_under_someone_elses_override(start):
    node, sandbox = start()
    sandbox.prepare(claim := vm(sandbox, "gpu-0"))
    node.kernel.set_override(node.addresses[0], "nvidia")
    sandbox.unprepare(claim)
    assert (drivers(node)[0], node.kernel.override_of(node.addresses[0])) == ("nvidia", "nvidia")


def test_many_gpus_switch_at_once(start):
    node, sandbox = start(h100s(8))
    claims = [vm(sandbox, *(f"gpu-{n}" for n in range(s, s + 4)), name=f"vm-{s}") for s in (0, 4)]
    assert [answer.error for answer in sandbox.kubelet.prepare(*claims).values()] == ["", ""]
    assert drivers(node) == ["vfio-pci"] * 8
    sandbox.kubelet.unprepare(*claims)
    assert drivers(node) == ["nvidia"] * 8


def test_a_release_that_the_disk_did_not_take_is_not_forgotten_by_a_restart(start):
    node, sandbox = start()
    sandbox.prepare(claim := vm(sandbox, "gpu-0"))
    (in_the_way := sandbox.data_dir / f"gpus/{node.addresses[0]}.json.gpu-dra-tmp").mkdir()
    sandbox.unprepare(claim)
    sandbox.stop(signal.SIGKILL)
    in_the_way.rmdir()
    sandbox.start(ON_DEMAND)
    assert "/dev/nvidia0" in sandbox.prepare(sandbox.allocate("job", "gpu-0")).nodes
