"""One scan of the node, and the thread that runs them."""

import itertools
import threading

import pytest

from plugin.health.monitor import HealthMonitor
from plugin.host.nvml.client import NvmlError
from plugin.inventory.inventory import Inventory
from plugin.inventory.snapshot import NvmlState
from plugin.model.availability import Reason
from plugin.model.errors import Unavailable
from plugin.runtime.timing import Deadline
from plugin.runtime.watchdog import STALL_SECONDS
from tests.support.scanning import ScannedNode


@pytest.fixture
def node(tmp_path):
    return ScannedNode(tmp_path)


def reasons(snapshot):
    return [gpu.availability.reason for gpu in snapshot.gpus.values()]


def names(snapshot):
    return [device.name for device in snapshot.devices]


def test_a_gpu_is_offered_once_nvml_has_described_it(node):
    first = node.scan()
    assert (first.is_complete, names(first)) == (False, [])
    assert reasons(first) == [Reason.NVML_PENDING] * 2
    node.answer()
    assert (node.scan().is_complete, names(node.snapshot)) == (True, ["gpu-0", "gpu-1"])
    assert node.problems() == []


def test_a_scan_that_finds_nothing_new_gives_the_same_snapshot_and_writes_nothing(node):
    node.answer()
    before = node.scan()
    inodes = [path.stat().st_ino for path in node.data_dir.glob("gpus/*")]
    assert node.scan() is node.scan() is before
    assert [path.stat().st_ino for path in node.data_dir.glob("gpus/*")] == inodes != []


def test_a_gpu_that_fails_costs_that_gpu_alone(node):
    node.answer()
    node.nvml.known[node.addresses[0]] = NvmlError("NVML did not answer within 20 s", "timeout")
    assert reasons(node.scan()) == [Reason.NVML_FAILED, Reason.AVAILABLE]
    [problem] = node.problems()
    assert problem.endswith("0000:1a:00.0 is not on offer: NVML did not answer within 20 s")


def test_a_gpu_stays_on_offer_while_it_is_asked_again(node):
    node.answer()
    node.scan()
    node.nvml.known.clear()
    assert [gpu.nvml for gpu in node.scan().gpus.values()] == [NvmlState.REPEAT_QUERY] * 2
    assert names(node.snapshot) == ["gpu-0", "gpu-1"]
    assert not node.scanner.is_current(node.snapshot, ["gpu-0"])


def test_a_rebind_shows_in_the_quick_check_and_in_the_next_scan(node):
    node.answer()
    node.scan()
    before = node.scan()  # The first scan has yet to learn which of the driver's files to watch.
    assert node.scanner.is_current(before, ["gpu-0", "gpu-1"])
    node.sim.rebind(node.addresses[1], "vfio-pci")
    assert not node.scanner.is_current(before, ["gpu-1"])
    assert names(node.scan()) == ["gpu-0", "gpu-vfio-1"]


class Gate:
    """Holds each scan at its read of sysfs, until the test lets one through."""

    def __init__(self, node):
        self.arrived, self.permits = threading.Semaphore(0), threading.Semaphore(0)
        self.threads = set()
        cards = node.sysfs.cards

        def held():
            self.threads.add(threading.current_thread().name)
            self.arrived.release()
            self.permits.acquire()
            return cards()

        node.sysfs.cards = held

    def wait_for_scan(self):
        assert self.arrived.acquire(timeout=60)


def test_a_scan_that_stalls_fails_its_waiters_in_time_and_shows_in_the_status(node):
    node.answer()
    gate, told = Gate(node), []
    inventory = Inventory(node.scanner, node.nvml, 3600, told.append, node.clock)
    inventory.start()
    gate.wait_for_scan()
    with pytest.raises(Unavailable, match="the scan of the node has not finished"):
        inventory.scan(Deadline(0.05))
    node.watchdog.check()
    assert node.status.summary().ready

    node.clock.now += STALL_SECONDS
    node.watchdog.check()
    assert node.status.summary().reason == "Stalled"
    assert "the scan of sysfs" in node.problems()[0]

    gate.permits.release(100)
    assert names(inventory.scan(Deadline(60))) == ["gpu-0", "gpu-1"]
    assert (node.problems(), gate.threads, told) == ([], {"scan"}, [inventory.snapshot])


def test_no_gpu_is_offered_while_a_scan_is_stalled(node):
    node.answer()
    gate, told = Gate(node), []
    inventory = Inventory(node.scanner, node.nvml, 3600, told.append, node.clock)
    inventory.start()
    gate.wait_for_scan()
    gate.permits.release()
    inventory.wake()
    gate.wait_for_scan()
    inventory.withhold_if_stalled()
    assert reasons(inventory.snapshot) == [Reason.AVAILABLE] * 2

    node.clock.now += STALL_SECONDS
    inventory.withhold_if_stalled()
    assert reasons(inventory.snapshot) == [Reason.SCAN_STALLED] * 2
    gate.permits.release(100)
    inventory.catch_up(Deadline(60))
    assert [names(snapshot) for snapshot in told[-2:]] == [[], ["gpu-0", "gpu-1"]]


def test_a_checkup_is_made_again_if_the_scan_that_started_it_is_late(node):
    gate = Gate(node)
    inventory = Inventory(node.scanner, node.nvml, 3600, lambda _snapshot: None, node.clock)
    inventory.start()
    gate.wait_for_scan()
    unused = dict.fromkeys(("faults", "sysfs", "nvml", "on_no_answer", "overrides", "interval"))
    fast_clock = itertools.count(step=3600).__next__
    with pytest.raises(NvmlError, match="has not finished") as caught:
        HealthMonitor(inventory=inventory, clock=fast_clock, **unused).check(
            node.addresses[0], None
        )
    assert caught.value.kind == "aborted"
    gate.permits.release(100)


def test_a_scan_that_was_under_way_does_not_answer_a_later_request(node):
    gate = Gate(node)
    inventory = Inventory(node.scanner, node.nvml, 3600, lambda _snapshot: None, node.clock)
    inventory.start()
    gate.wait_for_scan()
    inventory.wake()
    gate.permits.release()
    gate.wait_for_scan()
    assert inventory.wait_for_first_scan(Deadline(0))
    with pytest.raises(Unavailable):
        inventory.catch_up(Deadline(0.05))
    node.answer()
    gate.permits.release(100)
    assert inventory.catch_up(Deadline(60)).is_complete
