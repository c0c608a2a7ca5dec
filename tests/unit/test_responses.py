"""What Allocate gives a container, under each strategy and switch."""

import pytest

from cdi.root import Root
from plugin.claims.edits import DeviceEdits
from plugin.deviceplugin.resources import Unit
from plugin.deviceplugin.responses import VENDOR, ContainerResponse, ResponseBuilder
from plugin.host.driver import DriverFinder, DriverSettings
from plugin.host.proc import Proc
from plugin.host.sysfs import Sysfs
from plugin.inventory.snapshot import NvmlState
from plugin.sim.container import create_container
from plugin.sim.node import DRIVER_ROOT, SimNode, h100s
from tests.support.device_plugin import gpu_nodes
from tests.support.offers import gpu, settings

UNITS = [Unit(gpu(1), "GPU-1", "7"), Unit(gpu(2), "GPU-2", "8")]
LIST = "/var/run/nvidia-container-devices"
SWITCHES = ("--gdrcopy-enabled", "--gds-enabled", "--mofed-enabled")
BOTH_IDS = pytest.mark.parametrize(
    ("ids", "names"), [("uuid", ["GPU-1", "GPU-2"]), ("index", ["7", "8"])]
)


class Host:
    def __init__(self, folder):
        self.node, self.cdi = SimNode.build(folder, h100s(3)), folder / "cdi"
        root, sysfs = Root(str(folder), str(folder)), Sysfs(folder / "sys", lambda _: None)
        self._driver = DriverFinder(DriverSettings(DRIVER_ROOT, ""), root, sysfs).current()
        self._allotments = ResponseBuilder(DeviceEdits(root, sysfs, Proc(root)))

    def allot(self, strategy, ids="uuid", *flags, others=()):
        chosen = settings(
            *flags, DEVICE_LIST_STRATEGY=strategy, DEVICE_ID_STRATEGY=ids, CDI_ROOT=str(self.cdi)
        )
        self._allotments.write_specs([*others, *UNITS], self._driver, chosen)
        return self._allotments.for_container(UNITS, self._driver, chosen)


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@BOTH_IDS
def test_the_strategies_for_nvidias_runtime_name_the_gpus_and_write_nothing(host, ids, names):
    assert host.allot("envvar", ids) == ContainerResponse(
        {"NVIDIA_VISIBLE_DEVICES": ",".join(names)}
    )
    assert host.allot("volume-mounts", ids) == ContainerResponse(
        {"NVIDIA_VISIBLE_DEVICES": LIST}, {f"{LIST}/{name}": "/dev/null" for name in names}
    )
    assert not host.cdi.exists()


@BOTH_IDS
def test_the_cdi_strategies_give_just_those_gpus_and_the_driver(host, ids, names):
    expected = [f"{VENDOR}/gpu={name}" for name in names]
    annotated = host.allot("cdi-annotations", ids, "--cdi-annotation-prefix=example.com/")
    [(key, value)] = annotated.annotations.items()
    assert key.startswith("example.com/nvidia-device-plugin_")
    assert len(key.partition("/")[2]) <= 63
    assert (value, annotated.cdi_ids) == (",".join(expected), [])

    others = [Unit(gpu(0), "GPU-0", "6")]
    assert host.allot("cdi-cri", ids, others=others) == ContainerResponse(cdi_ids=expected)
    container = create_container(host.cdi, expected)
    assert gpu_nodes(container.nodes) == {"/dev/nvidia1", "/dev/nvidia2"}
    assert "/dev/nvidiactl" in container.nodes
    assert container.env["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert any(path.endswith("/libcuda.so.1") for path in container.mounts)


def test_device_specs_are_passed_only_beside_a_strategy_that_is_not_cdi(host):
    assert host.allot("cdi-cri,cdi-annotations", "uuid", "--pass-device-specs").nodes == {}
    nodes = host.allot("cdi-cri,envvar", "uuid", "--pass-device-specs").nodes
    assert gpu_nodes(nodes) == {"/dev/nvidia1", "/dev/nvidia2"}
    assert nodes["/dev/nvidia-uvm"] == f"{host.node.root}/dev/nvidia-uvm"


@pytest.mark.parametrize("doubt", [{"nvml": NvmlState.REPEAT_QUERY}, {"nvml": NvmlState.FAILED}])
def test_a_gpu_whose_minor_is_in_doubt_is_not_in_the_spec(host, doubt):
    host.allot("cdi-cri", others=[Unit(gpu(0, **doubt), "GPU-0", "6")])
    with pytest.raises(LookupError, match="unresolvable"):
        create_container(host.cdi, [f"{VENDOR}/gpu=GPU-0"])


def test_each_switch_gives_its_devices_if_the_host_has_them(host):
    bare = host.allot("cdi-cri", "uuid", *SWITCHES)
    assert bare.env == dict.fromkeys(["NVIDIA_GDRCOPY", "NVIDIA_GDS", "NVIDIA_MOFED"], "enabled")
    usual = create_container(host.cdi, bare.cdi_ids).nodes.keys()

    devices = [
        {"/dev/gdrdrv"},
        {"/dev/nvidia-fs0", "/dev/nvidia-fs1"},
        {"/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"},
    ]
    for path in set.union(*devices, {"/dev/infiniband/issm0", "/etc/cufile.json"}):
        host.node.put(path, "")
    for switch, expected in zip(SWITCHES, devices, strict=True):
        container = create_container(host.cdi, host.allot("cdi-cri", "uuid", switch).cdi_ids)
        assert container.nodes.keys() - usual == expected
        assert ("/etc/cufile.json" in container.mounts) == (switch == "--gds-enabled")
