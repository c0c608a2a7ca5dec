"""One claim of every kind, each on a GPU of its own, and how to tell that it has left no trace."""

import json
import os
from contextlib import suppress
from pathlib import Path

from plugin.sim.node import h100s
from plugin.sim.sandbox import opaque
from tests.support.dividing import mps, roles, sliced
from tests.support.forking import ForkingSandbox
from tests.support.programs import fork_programs
from tests.support.traces import leftovers

_PARTITION = "gpu-{}-mig-3g40gb-9-4"

# The device, its GPU's role, and how it is allocated. `prebound` is last, since it takes no minor.
KINDS = {
    "whole": ("gpu-{}", {}, {}),
    "admin": ("gpu-{}", {}, {"admin": True}),
    "on-demand": (
        "gpu-{}",
        {"passthrough": "on-demand"},
        {"config": [opaque("VfioDeviceConfig", "gpu")]},
    ),
    "static-mig": (_PARTITION, {}, {}),
    "dynamic-mig": (_PARTITION, {"mig": "dynamic"}, {}),
    "time-sliced": ("gpu-{}", {}, {"config": sliced("Long")}),
    "shared": ("gpu-{}", {"shares": 4}, {"config": sliced("Long"), "shared": True}),
    "mps": ("gpu-{}", {}, {"config": mps()}),
    "prebound": ("gpu-vfio-{}", {}, {}),
}


class _Sandbox(ForkingSandbox):
    def close(self):
        super().close()
        self.programs.kill()


class Scene:
    """A node with a GPU for each of these kinds. The daemon is not started yet."""

    def __init__(self, build, *kinds):
        self.kinds = [kind for kind in KINDS if kind in kinds]
        gpus, entries = h100s(len(self.kinds)), []
        for position, (gpu, kind) in enumerate(zip(gpus, self.kinds, strict=True)):
            gpu.uuid = f"GPU-00000000-0000-4000-8000-{position:012}"
            gpu.driver = "vfio-pci" if kind == "prebound" else "nvidia"
            gpu.mig_enabled = kind == "static-mig"
            gpu.persistence = "kernel" if kind == "on-demand" else "off"
            entries.append({"select": gpu.address, "passthrough": "prebound"} | KINDS[kind][1])
        self.node, self.sandbox = build(gpus, sandbox_type=_Sandbox)
        self.sandbox.programs = fork_programs(self.node, self.sandbox)
        if "static-mig" in kinds:
            self.node.mig(self.address("static-mig")).create("3g.40gb", 4)
        self.flags = [roles(self.node, *entries)]

    def address(self, kind):
        return self.node.addresses[self.kinds.index(kind)]

    def device(self, kind):
        return KINDS[kind][0].format(self.kinds.index(kind))

    def start(self):
        self.sandbox.start(*self.flags)

    def allocate(self, kind, name=None):
        return self.sandbox.allocate(name or kind, self.device(kind), **KINDS[kind][2])

    def wait_until_offered(self):
        wanted = set(map(self.device, self.kinds))
        self.sandbox.wait_for(lambda: wanted <= self.sandbox.devices().keys(), str(wanted))

    def hardware(self):
        kernel = self.node.kernel
        return {
            address: (
                (kernel.driver_of(address), kernel.override_of(address), gpu.persistence),
                (gpu.mig_enabled, gpu.mig_pending, gpu.instances),
                (gpu.compute_mode, gpu.time_slice),
            )
            for address, gpu in self.node.hardware.read().gpus.items()
        }

    def changes(self):
        """Those in the GPUs' records on disk."""
        records = (json.loads(p.read_bytes()) for p in self.sandbox.data_dir.glob("gpus/*.json"))
        lists = (r["record"].get(key, ()) for r in records for key in ("changes", "later_changes"))
        return [change for changes in lists for change in changes]

    def state(self):
        """All that a claim can leave behind. Files that were set aside are meant to stay."""
        data = self.sandbox.data_dir
        files = {*leftovers(self.sandbox), *data.glob("*/*-tmp"), *data.glob("mps/*")}
        files |= set(data.glob("dra-device-metadata/*"))
        return {
            "hardware": self.hardware(),
            "files": sorted(str(path) for path in files if path.suffix != ".damaged"),
            "changes": sorted(
                (c["kind"], sorted(u["name"] for u in c.get("claims", ())), c.get("done", False))
                for c in self.changes()
            ),
            "MPS daemons": self._mps_processes(),
        }

    def wait_for_state(self, wanted):
        def reached():
            with suppress(FileNotFoundError):  # A folder went while it was being listed.
                return self.state() == wanted

        try:
            self.sandbox.wait_for(reached, "the node's state")
        except Exception:
            assert self.state() == wanted
            raise

    def _mps_processes(self):
        """A supervisor has the folder as its argument, and its daemon writes to a file in there."""
        folder, found = str(self.sandbox.data_dir / "mps"), set()
        for process in Path("/proc").glob("[0-9]*") if "mps" in self.kinds else ():
            with suppress(OSError):
                if folder.encode() in (process / "cmdline").read_bytes():
                    found.add("supervisor")
                elif os.readlink(process / "fd/1").startswith(folder):
                    found.add(process.name)
        return len(found)
