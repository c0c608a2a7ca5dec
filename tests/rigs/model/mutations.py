"""One small fault for each promise, patched into a daemon before it serves."""

from msgspec.structs import replace

from plugin.claims import engine
from plugin.claims.engine import Claims, Prepared
from plugin.claims.locks import Locks
from plugin.claims.mig import Partitioner
from plugin.claims.specs import KIND
from plugin.host.sysfs import Sysfs
from plugin.inventory import inventory
from plugin.inventory.ledger import Ledger
from plugin.inventory.watchers import Watchers
from plugin.model.errors import PluginError
from plugin.model.mig import Placement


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
    Ledger.commit = lambda self, address, edit: self._records.update(
        {address: edit(self.get(address))}
    )


def undo_clears_every_instance():
    @_wrap(Partitioner, "undo")
    def _(original, self, address, change, deadline):
        for instance in self._layout(address, deadline).instances:
            placement = {f: getattr(instance.placement, f) for f in Placement.__struct_fields__}
            self._call("destroy_partition", address, deadline, placement=placement, gi=instance.gi)
        original(self, address, change, deadline)


def holders_are_not_checked():
    engine.check_exclusive = lambda *_: None


def a_record_is_enough():
    Claims._prepare_again = lambda _self, plan, _deadline: [
        Prepared(g, [f"{KIND}={plan.claim.ref.uid}-{g.allocation.device}"]) for g in plan.grants
    ]


def unprepare_reads_the_claim():
    @_wrap(Claims, "unprepare")
    def _(original, self, uid, deadline):
        if plan := self._store.get(uid):
            self._fetch(plan.claim.ref, deadline)
        original(self, uid, deadline)


def one_lock_for_the_node():
    @_wrap(Locks, "hold")
    def _(original, self, names, deadline):
        return original(self, ["all"] if self._kind == "GPU" else names, deadline)


def faults_are_not_published():
    @_wrap(inventory, "offer")
    def _(original, gpu, *arguments, **options):
        return original(replace(gpu, verdict=None), *arguments, **options)


def mig_excludes_passthrough():
    @_wrap(Partitioner, "apply")
    def _(original, self, plan, deadline):
        switched = any(gpu.switch for gpu in self._inventory.snapshot.gpus.values())
        if switched and any(grant.dynamic for grant in plan.held):
            raise PluginError("dynamic MIG does not go with passthrough")
        original(self, plan, deadline)


def idle_gpus_are_watched():
    @_wrap(Watchers, "__init__")
    def _(original, self, nvml, health, snapshot, _in_use):
        original(self, nvml, health, snapshot, lambda _gpu: True)
