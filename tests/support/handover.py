"""A simulated node on which the Go driver has prepared claims."""

import json

import pytest

from plugin.model.claim_ref import ClaimRef
from plugin.model.errors import PluginError
from plugin.sim.container import create_container
from plugin.sim.sandbox import opaque
from tests.support import go_driver as go

LONG = opaque(
    "GpuConfig", sharing={"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}
)
MPS = opaque("GpuConfig", sharing={"strategy": "MPS"})


class Handover:
    def __init__(self, node, sandbox):
        self.node, self.sandbox, self.claims = node, sandbox, {}
        self.uuids = [gpu.uuid for gpu in node.hardware.read().gpus.values()]
        self.checkpoint = sandbox.data_dir / "checkpoint.json"
        sandbox.data_dir.mkdir(parents=True)

    def gpu(self, n):
        return go.gpu(f"gpu-{n}", self.uuids[n])

    def hardware(self, n):
        return self.node.hardware.read().gpus[self.node.addresses[n]]

    def set(self, n, **fields):
        with self.node.hardware.edit() as state:
            for name, value in fields.items():
                setattr(state.gpus[self.node.addresses[n]], name, value)

    def divide(self, n, *starts):
        (mig := self.node.mig(self.node.addresses[n])).set_mode(True)
        return [
            go.mig(f"gpu-{n}-mig-3g40gb-9-{start}", self.uuids[n], mig.create("3g.40gb", start))
            for start in starts
        ]

    def add(self, name, *devices, **allocation):
        ref = self.sandbox.allocate(name, *(device[0] for device in devices), **allocation)
        status = self.sandbox.api.objects.get("resourceclaims/default", name)["status"]
        self.claims[name] = claim = go.GoClaim(ref.uid, status, list(devices))
        claim.write_spec(self.sandbox.cdi_dir)
        return claim

    def write(self, *, v2=True):
        data = go.checkpoint(self.claims.values(), go.boot_id(self.node.root) if v2 else None)
        self.checkpoint.write_bytes(data)
        return data

    def ref(self, name):
        return ClaimRef("default", name, self.claims[name].uid)

    def end(self, *names):
        for name in names:
            self.sandbox.unprepare(self.ref(name))

    def specs(self, suffix=""):
        """The names of the claims that have one."""
        folder = self.sandbox.cdi_dir
        return {name for name, c in self.claims.items() if any(folder.glob(f"*{c.uid}*{suffix}"))}

    def wait_adopted(self, *names):
        self.sandbox.wait_for(lambda: self.specs(".json") >= set(names), "our specs")

    def wait_logged(self, text):
        self.sandbox.wait_for(lambda: text in self.sandbox.log, text)

    def restart_container(self, name):
        return create_container(self.sandbox.cdi_dir, self.claims[name].cdi_ids)

    def listed(self):
        claims = json.loads(self.sandbox.run("claims", "-o", "json").stdout)["claims"]
        return {claim["pods"][0].removesuffix("-pod"): claim for claim in claims}

    def assert_held(self, device, by):
        newcomer = self.sandbox.allocate(f"after-{by}-{device}", device)
        with pytest.raises(PluginError, match=f"still held .*{self.claims[by].uid}"):
            self.sandbox.prepare(newcomer, timeout=3)
