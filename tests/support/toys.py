"""Small stand-ins for unit tests: a clock, and steps that only write down what they are asked."""

from cdi.spec import Edits
from plugin.claims.step import Step
from plugin.model.changes import HardwareChange
from plugin.model.errors import PluginError


class Clock:
    """Time that passes only when a test says so."""

    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


class Fabric(HardwareChange, frozen=True):
    kind = "ToyFabric"
    spans_gpus = True
    undo_action = "release the fabric"

    name: str

    @property
    def key(self):
        return self.name


class Led(HardwareChange, frozen=True):
    kind = "ToyLed"
    undo_action = "turn the LED off"

    colour: str = "green"


class _Toy(Step):
    def __init__(self, context, done):
        super().__init__(context)
        self.done = done
        self.failures = {}
        """The error to raise, by what it would have done."""

    def is_needed(self, plan):
        return bool(plan.held)

    def act(self, what):
        if what in self.failures:
            raise PluginError(self.failures[what])
        self.done.append(what)


class FabricStep(_Toy):
    """One change for all of a claim's GPUs."""

    kinds = (Fabric,)

    def apply(self, plan, _deadline):
        change = Fabric(name=plan.uid)
        self.changes.begin(change, plan.owner, *plan.addresses)
        self.act("fabric on")
        self.changes.finish(change, *plan.addresses)

    def undo(self, _address, _change, _deadline):
        self.act("fabric off")


class LedStep(_Toy):
    """One change for each GPU."""

    kinds = (Led,)

    def apply(self, plan, _deadline):
        for address in sorted(plan.addresses):
            self.changes.begin(Led(), plan.owner, address)
            self.act(f"led on {address}")
            self.changes.finish(Led(), address)

    def container_edits(self, plan, _device):
        return Edits(env=(f"LED={plan.uid}",))

    def undo(self, address, _change, _deadline):
        self.act(f"led off {address}")
