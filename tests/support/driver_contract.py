"""Which GPUs the daemon opens and what it waits for, on NVIDIA's libraries and on the simulator.

Subclass these where a fixture `make_gpus` gives a `Gpus` with as many as it is asked for.
"""

import json
from collections import Counter

import pytest

from plugin.sim.sandbox import opaque
from tests.support import device_plugin
from tests.support.device_plugin import GPU
from tests.support.dividing import DYNAMIC, ONE_G, THREE_G, mps, refusal, roles, sliced
from tests.support.gpus import Settings
from tests.support.health import taints, wait_for_failed_probe, wait_for_xids
from tests.support.traces import leftovers

NO_CHECKS, OFTEN = "--idle-check-interval=0", "--idle-check-interval=0.3"


def gpus_per_process(gpus):
    return set(Counter(opened.pid for opened in gpus.opens()).values())


class IsolationContract:
    def test_every_kind_of_claim_opens_its_own_gpu_once_beside_a_hung_and_an_excluded_one(
        self, make_gpus
    ):
        gpus = make_gpus(6)
        divided, whole, time_sliced, shared, hung, excluded = gpus.addresses
        sandbox = gpus.sandbox
        gpus.hang(hung)
        config = roles(
            gpus.node, {"select": divided, "mig": "dynamic"}, {"select": excluded, "exclude": True}
        )
        gpus.start(config, NO_CHECKS, offering=(0, 1, 2, 3))
        sandbox.wait_for(lambda: not gpus.is_open(shared), "the end of discovery")
        limits = mps(defaultActiveThreadPercentage=30, defaultPinnedDeviceMemoryLimit="1536Mi")
        claims = {
            whole: (sandbox.allocate("whole", "gpu-1"), Settings()),
            time_sliced: (
                sandbox.allocate("sliced", "gpu-2", config=sliced("Long")),
                Settings(time_slice=3),
            ),
            shared: (sandbox.allocate("mps", "gpu-3", config=limits), Settings(compute_mode=3)),
            divided: (sandbox.allocate("mig", THREE_G), Settings(mig_mode=True, mig_instances=1)),
        }

        for address, (claim, settings) in claims.items():
            before = len(gpus.opens())
            container = sandbox.prepare(claim)
            sandbox.wait_for(lambda a=address: gpus.listeners(a), "a watcher")
            assert f"/dev/nvidia{gpus.addresses.index(address)}" in container.nodes
            assert gpus.settings(address) == settings
            assert {opened.address for opened in gpus.opens()[before:]} - {hung} == {address}
            assert gpus.workers(address, before) == 1
        for address, (claim, _) in claims.items():
            sandbox.unprepare(claim)
            assert gpus.settings(address) == Settings()
            sandbox.wait_for(lambda a=address: not gpus.is_open(a), "the idle GPU to be closed")

        assert gpus_per_process(gpus) == {1}
        assert {o.address for o in gpus.opens() if o.program == "nvidia-smi"} == {time_sliced}
        assert {opened.address for opened in gpus.opens()} == {*claims, hung}
        assert leftovers(sandbox) == []

    def test_a_hung_gpu_costs_only_itself_and_is_not_said_to_need_a_reset(self, make_gpus):
        gpus = make_gpus(3)
        sandbox, (sound, hung, later) = gpus.sandbox, gpus.addresses
        gpus.hang(hung)
        gpus.start("--nvml-timeout=3", NO_CHECKS, offering=(0, 2))

        before = len(gpus.opens())
        gpus.node.kernel.log_xid(sound, 162)
        sandbox.wait_for(lambda: gpus.workers(sound, before), "a probe")
        gpus.hang(later)
        gpus.node.kernel.log_xid(later, 162)
        wait_for_failed_probe(sandbox, later, "NVML did not answer")
        gpus.wait_for_offer(0)
        sandbox.prepare(sandbox.allocate("spared", "gpu-0"))
        assert sandbox.condition()["status"] == "True"
        assert taints(sandbox) == {} and "reset" not in sandbox.log

        for address in (hung, later):
            gpus.hang(address, False)
        gpus.wait_for_offer(0, 1, 2)

    def test_a_node_on_which_no_gpu_answers_is_not_ready(self, make_gpus):
        gpus = make_gpus(2)
        for address in gpus.addresses:
            gpus.hang(address)
        gpus.sandbox.start("--nvml-timeout=1")
        assert "did not answer" in gpus.sandbox.wait_for_condition("NvmlUnavailable")["message"]

    def test_xids_come_from_the_gpu_in_use_while_its_worker_takes_other_calls(self, make_gpus):
        gpus = make_gpus(2)
        sandbox, used = gpus.sandbox, gpus.addresses[0]
        gpus.start(DYNAMIC, NO_CHECKS)
        gpus.wait_until_closed()
        before = len(gpus.opens())
        sandbox.prepare(sandbox.allocate("first", ONE_G))
        sandbox.wait_for(lambda: gpus.listeners(used), "a watcher")

        for _ in range(2):
            sandbox.prepare(second := sandbox.allocate(f"second-{_}", THREE_G))
            assert gpus.settings(used).mig_instances == 2
            sandbox.unprepare(second)
        assert (gpus.workers(used, before), gpus.listeners(used)) == (1, 1)
        assert [gpus.is_open(address) for address in gpus.addresses] == [True, False]

        gpus.send_xid(used, 109)
        sandbox.wait_for(lambda: "xid=109" in taints(sandbox).get(ONE_G, ""), "the taint")

    def test_with_no_right_to_a_namespace_the_gpus_share_a_worker_and_the_node_says_so(
        self, make_gpus
    ):
        gpus = make_gpus(3)
        sandbox = gpus.sandbox
        gpus.forbid_namespaces()
        gpus.start(NO_CHECKS)
        [warning] = sandbox.wait_for(lambda: sandbox.events("GpusNotIsolated"), "a warning")
        assert "unshare: Operation not permitted" in warning
        gpus.wait_until_closed()

        before = len(gpus.opens())
        sandbox.prepare(claim := sandbox.allocate("pair", "gpu-0", "gpu-1"))
        sandbox.wait_for(lambda: all(map(gpus.listeners, gpus.addresses[:2])), "watchers")
        assert len({opened.pid for opened in gpus.opens()[before:]}) == 1
        gpus.send_xid(gpus.addresses[1], 109)
        wait_for_xids(sandbox, {"gpu-1": 109})
        sandbox.unprepare(claim)
        gpus.wait_until_closed()


class SlownessContract:
    start_seconds: float
    """Of one cold open."""
    nvml_timeout: float
    """Less than eight of those take."""

    def test_gpus_that_queue_to_open_are_all_offered_and_then_left_closed(self, make_gpus):
        gpus = make_gpus(8)
        gpus.slow_down(self.start_seconds)
        gpus.start(f"--nvml-timeout={self.nvml_timeout}")
        gpus.wait_until_closed()
        assert [gpus.workers(address) for address in gpus.addresses] == [1] * 8
        assert "GpuUnavailable" not in gpus.sandbox.log

        findings = json.loads(gpus.sandbox.run("doctor", "-o", "json").stdout)["findings"]
        [advice] = [finding for finding in findings if finding["check"] == "persistence"]
        assert advice["status"] == "warn" and "nvidia-persistenced" in advice["message"]

    @pytest.mark.parametrize(
        ("devices", "config"),
        [
            ([[f"gpu-{n}" for n in range(8)]], mps()),
            ([[f"gpu-0-mig-1g10gb-19-{start}"] for start in range(7)], ()),
        ],
        ids=["mps-on-eight-gpus", "seven-partitions-of-one"],
    )
    def test_claims_on_gpus_that_are_slow_to_open_prepare_at_the_first_try(
        self, make_gpus, devices, config
    ):
        gpus = make_gpus(len(devices[0]))
        sandbox = gpus.sandbox
        gpus.start(DYNAMIC, NO_CHECKS, f"--nvml-timeout={self.nvml_timeout}")
        gpus.wait_until_closed()
        gpus.slow_down(self.start_seconds)
        before = len(gpus.opens())

        claims = [sandbox.allocate(names[0], *names, config=config) for names in devices]
        answers = sandbox.kubelet.prepare(*claims)

        assert [answers[claim.uid].error for claim in claims] == [""] * len(claims)
        assert {gpus.workers(address, before) for address in gpus.addresses} == {1}
        assert "GpuUnavailable" not in sandbox.log and "reset" not in sandbox.log


class DiscoveryContract:
    def test_an_idle_gpu_that_nvml_loses_is_withdrawn_until_it_is_back(self, make_gpus):
        gpus = make_gpus(2)
        gpus.start(OFTEN)
        gpus.hide(gpus.addresses[1])
        gpus.wait_for_offer(0)
        assert "gpu-1" in refusal(gpus.sandbox, gpus.sandbox.allocate("late", "gpu-1"), timeout=3)
        gpus.hide(gpus.addresses[1], False)
        gpus.wait_for_offer(0, 1)

    def test_indexes_skip_a_gpu_that_nvml_does_not_list(self, make_gpus):
        gpus = make_gpus(3)
        sandbox, manager = gpus.sandbox, gpus.sandbox.device_manager
        gpus.hide(gpus.addresses[0])
        device_plugin.launch(sandbox, "--device-id-strategy=index")
        sandbox.wait_for(lambda: len(manager.healthy().get(GPU, ())) == 2, "two GPUs")

        listed = {
            uuid: manager.allocate(uuid, GPU, uuid).envs["NVIDIA_VISIBLE_DEVICES"]
            for uuid in manager.healthy()[GPU]
        }
        assert listed == self.indexes(gpus)
        assert sorted(listed.values()) == ["0", "1"]

    def indexes(self, gpus):
        """By UUID, as `nvidia-smi -L` has them."""
        raise NotImplementedError


class SettingsContract:
    def test_persistence_comes_back_from_passthrough_in_the_form_that_it_had(self, make_gpus):
        gpus = make_gpus(3)
        sandbox = gpus.sandbox
        forms = dict(zip(gpus.addresses, ("daemon", "kernel", "off"), strict=True))
        gpus.keep_initialised(forms)
        gpus.start("--passthrough=on-demand", NO_CHECKS)
        config = [opaque("VfioDeviceConfig", "gpu")]

        for number, address in enumerate(gpus.addresses):
            before = len(gpus.opens())
            sandbox.prepare(
                claim := sandbox.allocate(f"vm-{number}", f"gpu-{number}", config=config)
            )
            assert gpus.node.kernel.driver_of(address) == "vfio-pci"
            assert {a: gpus.persistence(a) for a in forms} == forms | {address: "off"}
            assert gpus.workers(address, before) == 1
            sandbox.unprepare(claim)
            assert {a: gpus.persistence(a) for a in forms} == forms

    @pytest.mark.parametrize(
        ("config", "words"),
        [
            ({"multiUser": True}, "multiUser needs driver 555 or later"),
            ({"defaultActiveThreadPercentage": 0}, "thread_percentage 0`, and has 100.0 instead"),
        ],
        ids=["multi-user", "no-threads"],
    )
    def test_what_the_mps_daemon_of_550_does_not_take_fails_the_claim(
        self, make_gpus, config, words
    ):
        gpus = make_gpus(1)
        gpus.start()
        claim = gpus.sandbox.allocate("job", "gpu-0", config=mps(**config))
        assert words in refusal(gpus.sandbox, claim)
        assert gpus.settings(gpus.addresses[0]) == Settings()
        assert not any(gpus.sandbox.data_dir.glob("mps/*"))
