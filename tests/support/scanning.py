"""The real scanner on a simulated node's files, with NVML's answers given by the test."""

from contextlib import nullcontext

from cdi.root import Root
from plugin.host.driver import DriverFinder, DriverSettings
from plugin.host.proc import Proc
from plugin.host.sysfs import Sysfs
from plugin.inventory.availability import Circumstances
from plugin.inventory.roles import RoleResolver
from plugin.inventory.scanner import Scanner
from plugin.inventory.snapshot import Snapshot
from plugin.model.gpu import Facts
from plugin.model.roles import Role
from plugin.runtime.status import Status
from plugin.runtime.watchdog import Watchdog
from plugin.sim.node import DRIVER_ROOT, SimNode, h100s
from plugin.state.codec import GpuCodec
from plugin.state.gpus import GpuStore
from tests.support.toys import Clock, Fabric, Led

BOOT = "boot"


class Answers:
    """Stands in for the prober."""

    def __init__(self):
        self.known = {}

    def answers(self, _library, tokens, _served=()):
        return {address: self.known.get(address) for address in tokens}

    def paused(self, _address):
        return nullcontext()


class ScannedNode:
    def __init__(self, folder, count=2):
        self.sim = SimNode.build(folder, h100s(count))
        self.addresses = self.sim.addresses
        self.data_dir = folder / "data"
        self.host = Root(str(folder), str(folder))
        self.sysfs, self.proc = Sysfs(folder / "sys", lambda _: None), Proc(self.host)
        self.nvml, self.status, self.clock = Answers(), Status(), Clock()
        self.watchdog = Watchdog(self.status, lambda: None, self.clock)
        self.codec = GpuCodec([Fabric, Led])
        self.store = GpuStore(self.data_dir, self.codec, BOOT, {})
        self.scanner = Scanner(
            host=self.host,
            sysfs=self.sysfs,
            proc=self.proc,
            drivers=DriverFinder(DriverSettings(DRIVER_ROOT, ""), self.host, self.sysfs),
            prober=self.nvml,
            store=self.store,
            roles=RoleResolver(None, Role(), None, lambda _address: False),
            circumstances=lambda: Circumstances(None),
            status=self.status,
            watchdog=self.watchdog,
        )
        self.snapshot = Snapshot()

    def answer(self):
        """Have NVML describe every GPU."""
        for address in self.addresses:
            minor = self.sim.minor_of(address)
            self.nvml.known[address] = Facts(f"GPU-{minor}", minor)

    def scan(self):
        self.snapshot = self.scanner.scan(self.snapshot)
        return self.snapshot

    def problems(self):
        return [str(problem) for problem in self.status.problems]
