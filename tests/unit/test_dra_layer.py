"""The publisher and the kubelet's sockets, for a driver that has nothing to do with GPUs."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from plugin.dra.driver import PreparedDevice
from plugin.dra.plugin import DraPlugin
from plugin.dra.publisher import Publisher
from plugin.dra.resource_api import ResourceApi
from plugin.kube.api import Api, Throttle
from plugin.model.claim_ref import ClaimRef
from plugin.model.errors import PluginError
from plugin.model.slice_device import SliceDevice, Taint
from plugin.runtime.status import Status
from plugin.sim.apiserver import ApiServer
from plugin.sim.kubelet import Kubelet
from plugin.sim.objects import Refusal
from tests.support.toys import Clock
from tests.support.waiting import wait_for


class Channels:
    name = "channel.example.com"

    def __init__(self):
        self.listed, self.discovering, self.prepared = channels(1), False, set()

    def devices(self):
        return self.listed

    def is_discovering(self):
        return self.discovering

    def prepare(self, claim, _deadline):
        if claim.name == "bad":
            raise PluginError("no channel is left")
        self.prepared.add(claim.uid)
        return [PreparedDevice("link", "channel-0", ["example.com/channel=0"])]

    def unprepare(self, claim, _deadline):
        self.prepared.discard(claim.uid)


def channels(count, **fields):
    return [SliceDevice(f"channel-{n}", {"id": n}, **fields) for n in range(count)]


class Cluster:
    """A publisher whose passes the test makes itself."""

    def __init__(self, folder):
        self.server, self.driver, self.status, self.clock = (
            ApiServer(),
            Channels(),
            Status(),
            Clock(),
        )
        self.server.objects.create("nodes", {"metadata": {"name": "n"}})
        self.server.write_kubeconfig(folder / "kubeconfig")
        self.resources = ResourceApi(Api(str(folder / "kubeconfig"), Throttle()))
        self.features = []

    def publisher(self):
        publisher = Publisher(
            self.driver, "n", self.resources, self.status, self.features.append, self.clock
        )
        publisher.start_watch()
        wait_for(
            lambda: ("WATCH", self.resources.slices_path()) in self.server.requests, "the watch"
        )
        return publisher

    def specs(self):
        return [item["spec"] for item in self.server.objects.listing("resourceslices")["items"]]

    def writes(self):
        requests, self.server.requests = self.server.requests, []
        return [method for method, _ in requests if method in ("POST", "PUT", "DELETE")]


@pytest.fixture
def cluster(tmp_path):
    yield (cluster := Cluster(tmp_path))
    cluster.server.stop()


def test_only_the_difference_is_written_and_several_writes_get_a_new_generation(cluster):
    publisher = cluster.publisher()
    steps = [
        (1, ["POST"], [1]),
        (1, [], [1]),
        (2, ["PUT"], [1]),
        (129, ["PUT", "POST"], [2, 2]),
        (1, ["PUT", "DELETE"], [3]),
    ]
    for count, writes, generations in steps:
        cluster.driver.listed = channels(count)
        assert publisher.publish() is None
        assert cluster.writes() == writes
        assert [spec["pool"]["generation"] for spec in cluster.specs()] == generations
    assert [spec["driver"] for spec in cluster.specs()] == ["channel.example.com"]
    assert cluster.status.summary().ready


def test_a_start_waits_for_the_driver_but_not_for_ever(cluster):
    cluster.driver.discovering = True
    publisher = cluster.publisher()
    cluster.clock.now += publisher.publish()
    assert cluster.specs() == []
    publisher.publish()
    assert len(cluster.specs()) == 1


def test_a_refused_write_is_reported_and_tried_again(cluster):
    def refuse(method, _path):
        if method == "POST":
            raise Refusal(403, "no slices for you")

    publisher = cluster.publisher()
    cluster.server.intercept = refuse
    assert publisher.publish() > 0
    assert "no slices for you" in cluster.status.summary().lines[0]
    cluster.server.intercept = lambda *_: None
    assert (publisher.publish(), cluster.status.summary().ready) == (None, True)


def test_a_device_is_left_out_if_the_server_would_drop_its_taint(cluster):
    cluster.server.drops = {"taints"}
    cluster.driver.listed = channels(1, taint=Taint("example.com/down", "", "2026-01-01T00:00:00Z"))
    cluster.publisher().publish()
    assert (cluster.specs(), cluster.features[-1].taints) == ([], False)


def test_the_kubelet_registers_it_and_gets_an_answer_for_each_claim(cluster):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        registry, driver = Path(folder, "registry"), cluster.driver
        plugin = DraPlugin(
            driver,
            node="n",
            resources=cluster.resources,
            registry_dir=registry,
            data_dir=Path(folder),
            status=cluster.status,
        )
        plugin.start()
        plugin.maintain()
        kubelet = Kubelet(registry)
        wait_for(kubelet.register, "registration")
        wait_for(lambda: cluster.status.summary().ready, "the slices")
        assert kubelet.info.name == "channel.example.com"

        good, bad = ClaimRef("default", "good", "1"), ClaimRef("default", "bad", "2")
        answers = kubelet.prepare(good, bad)
        [device] = answers["1"].devices
        assert (device.pool_name, list(device.cdi_device_ids)) == ("n", ["example.com/channel=0"])
        assert answers["2"].error == "claim default/bad: no channel is left"
        assert driver.prepared == {"1"}
        kubelet.unprepare(good)
        assert driver.prepared == set()
        plugin.stop()


def test_it_imports_nothing_about_gpus():
    program = "import sys, plugin.dra.plugin; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in imported if any(w in name for w in ("gpu", "nvml", "claims"))] == []
