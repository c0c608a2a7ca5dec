"""One small fault for each promise, patched into a daemon before it serves."""

from msgspec.structs import replace

from plugin.claims import runner
from plugin.claims.locks import Locks
from plugin.claims.manager import ClaimManager
from plugin.claims.specs import KIND
from plugin.claims.steps.mig import MigStep
from plugin.dra.driver import PreparedDevice
from plugin.health.watchers import Watchers
from plugin.host.sysfs import Sysfs
from plugin.inventory import scanner
from plugin.model.errors import PluginError
from plugin.model.mig import Placement
from plugin.state.gpus import GpuStore


def _wrap(owner, name):
    """The decorated function takes the place of an attribute, and gets the original first."""
    original = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *a, **k: new(original, *a, **k))


def vfio_is_for_ever():
    seen = {}

    @_wrap(Sysfs, "binding")
    def _(original, self, address):
        binding = seen.get(address) or original(self, address)
        if binding.vfio_ready and address.startswith("0000:86"):
            seen[address] = binding
        return binding


def intent_stays_in_memory():
    GpuStore.commit = lambda self, address, edit: self._gpus.update(
        {address: edit(self.get(address))}
    )


def undo_clears_every_instance():
    @_wrap(MigStep, "undo")
    def _(original, self, address, change, deadline):
        for instance in self._layout(address, deadline).instances:
            placement = {f: getattr(instance.placement, f) for f in Placement.__struct_fields__}
            self._call("destroy_partition", address, deadline, placement=placement, gi=instance.gi)
        original(self, address, change, deadline)


def holders_are_not_checked():
    runner.check_exclusive = lambda *_: None


def a_record_is_enough():
    ClaimManager._prepare_again = lambda _self, plan, _deadline: [
        PreparedDevice(d.allocation.parent_request, d.name, [f"{KIND}={plan.uid}-{d.name}"])
        for d in plan.devices
    ]


def unprepare_reads_the_claim():
    @_wrap(ClaimManager, "unprepare")
    def _(original, self, uid, deadline):
        if plan := self._store.get(uid):
            self._fetch(plan.claim.ref, deadline)
        original(self, uid, deadline)


def one_lock_for_the_node():
    @_wrap(Locks, "hold")
    def _(original, self, names, deadline):
        return original(self, ["all"] if self._kind == "GPU" else names, deadline)


def faults_are_not_published():
    @_wrap(scanner.Scanner, "_observe")
    def _(original, self, card):
        return replace(original(self, card), fault=None)


def mig_excludes_passthrough():
    @_wrap(MigStep, "apply")
    def _(original, self, plan, deadline):
        rebound = any(gpu.rebind for gpu in self.inventory.snapshot.gpus.values())
        if rebound and any(device.dynamic for device in plan.held):
            raise PluginError("dynamic MIG does not go with passthrough")
        original(self, plan, deadline)


def idle_gpus_are_watched():
    @_wrap(Watchers, "__init__")
    def _(original, self, nvml, health, snapshot, _in_use, clock):
        original(self, nvml, health, snapshot, lambda _gpu: True, clock)
