"""The steps of `gpu-dra demo`. They print only what they read back from the simulated node."""

import json
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from plugin.model.claim import ON_DEMAND_CLASS
from plugin.model.claim_ref import ClaimRef
from plugin.sim.container import Container
from plugin.sim.hardware import SimGpu
from plugin.sim.node import SimNode, h100s
from plugin.sim.objects import Json
from plugin.sim.sandbox import Sandbox, opaque

_DIVIDED, _SHARED, _FAULTY, _ON_DEMAND, _PREBOUND = 0, 3, 4, 5, 7
_NEEDS_RESET = 109
_ADDRESS = "resource.kubernetes.io/pciBusID"


def demo_gpus() -> list[SimGpu]:
    gpus = h100s(8, prebound=[_PREBOUND])
    gpus[_FAULTY].persistence = "kernel"  # Without it, its reset could not be seen.
    return gpus


class Tour:
    """Runs the demo's steps in order, and prints the outcome of each."""

    def __init__(self, node: SimNode, sandbox: Sandbox) -> None:
        self._node = node
        self._sandbox = sandbox
        self._console = Console(highlight=False, markup=False, soft_wrap=True)

    def run(self) -> None:
        self._show_node()
        self._show_slices()
        claims = [self._container_claim(), self._vm_claim(), self._on_demand_claim()]
        claims += [*self._mig_claims(), self._mps_claim()]
        self._run("claims")
        self._fault()
        self._release(claims)

    def _show_node(self) -> None:
        self._heading("A simulated node")
        kernel = self._node.kernel
        rows = [
            (address, gpu.board.product, kernel.driver_of(address), kernel.group_of(address))
            for address, gpu in self._node.hardware.read().gpus.items()
        ]
        self._table(("PCI address", "Product", "Driver", "IOMMU group"), rows)

    def _show_slices(self) -> None:
        self._heading("The daemon registers with the kubelet and publishes ResourceSlices")
        sandbox = self._sandbox
        addresses = self._node.addresses
        roles = [
            {"select": addresses[_DIVIDED], "mig": "dynamic"},
            {"select": addresses[_ON_DEMAND], "passthrough": "on-demand"},
        ]
        file = self._node.put("/etc/gpu-dra.yaml", json.dumps({"gpus": roles}))
        sandbox.start(f"--node-config={file}", "--rescan-interval=0.2")
        sandbox.wait_for(lambda: len(self._whole_devices()) == len(addresses), "the slices")
        rows = [
            (
                name,
                values["type"],
                values[_ADDRESS],
                values["productName"],
                values.get("driverVersion"),
            )
            for name, values in sorted(self._whole_devices().items())
        ]
        self._table(("Device", "type", "pciBusID", "productName", "driverVersion"), rows)
        self._line("and", f"{len(sandbox.devices()) - len(rows)} MIG placements on gpu-0")

    def _whole_devices(self) -> dict[str, Json]:
        return {
            n: values for n, values in self._sandbox.devices().items() if values["type"] != "mig"
        }

    def _container_claim(self) -> ClaimRef:
        self._heading("A pod claims gpu-2. Its container gets:")
        claim = self._sandbox.allocate("training", "gpu-2")
        self._show_container(self._sandbox.prepare(claim))
        return claim

    def _vm_claim(self) -> ClaimRef:
        self._heading("A virtual machine claims gpu-vfio-7. Its launcher gets:")
        config = opaque("VfioDeviceConfig", source="FromClass", iommu={"enableAPIDevice": True})
        claim = self._sandbox.allocate("win-vm", "gpu-vfio-7", config=[config])
        self._show_container(self._sandbox.prepare(claim))
        return claim

    def _on_demand_claim(self) -> ClaimRef:
        self._heading("Another claims gpu-5, which may be switched on demand. Its launcher gets:")
        config = opaque("VfioDeviceConfig", source="FromClass", iommu={"enableAPIDevice": True})
        claim = self._sandbox.allocate(
            "linux-vm", "gpu-5", config=[config], device_class=ON_DEMAND_CLASS
        )
        self._show_container(self._sandbox.prepare(claim))
        self._show_binding(_ON_DEMAND)
        return claim

    def _mig_claims(self) -> list[ClaimRef]:
        self._heading("Two pods claim MIG partitions of gpu-0, which are made for them")
        claims = []
        for name, device in (("small", "gpu-0-mig-1g10gb-19-0"), ("large", "gpu-0-mig-3g40gb-9-4")):
            claims.append(self._sandbox.allocate(name, device))
            nodes = self._sandbox.prepare(claims[-1]).nodes
            self._line("devices", " ".join(n for n in sorted(nodes) if n[-1].isdigit()))
        self._show_settings(_DIVIDED)
        return claims

    def _mps_claim(self) -> ClaimRef:
        self._heading("A pod shares gpu-3 among its containers with MPS. Each gets:")
        sharing = {"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}}
        config = opaque("GpuConfig", sharing=sharing)
        claim = self._sandbox.allocate("serving", "gpu-3", config=[config])
        self._show_container(self._sandbox.prepare(claim))
        self._show_settings(_SHARED)
        return claim

    def _fault(self) -> None:
        self._heading(f"gpu-4 logs XID {_NEEDS_RESET}")
        sandbox = self._sandbox
        address = self._node.addresses[_FAULTY]

        def taints() -> list[str]:
            devices = (d for item in sandbox.slices() for d in item["spec"].get("devices", []))
            return [
                f"{device['name']} {taint['key']}={taint['value']}:{taint['effect']}"
                for device in devices
                for taint in device.get("taints", [])
            ]

        def opened() -> int:
            return self._node.hardware.logged("nvml").count(f"open {address}")

        before = opened()
        self._node.kernel.log_xid(address, _NEEDS_RESET)
        self._line("tainted", ", ".join(sandbox.wait_for(taints, "the taint")))
        # A reset shows as a fall in the energy counter, so one reading must come before it.
        sandbox.wait_for(lambda: opened() > before + 2, "the daemon's probes")
        self._run("devices")
        self._heading("An administrator resets gpu-4")
        self._node.kernel.reset(address)
        sandbox.wait_for(lambda: not taints(), "the GPU's return")
        self._line("tainted", "nothing")

    def _run(self, command: str) -> None:
        self._heading(f"$ gpu-dra {command}")
        self._console.print(self._sandbox.run(command).stdout, end="")

    def _show_settings(self, position: int) -> None:
        gpu = self._node.hardware.read().gpus[self._node.addresses[position]]
        mig = " and ".join(i.profile for i in gpu.instances) if gpu.mig_enabled else "off"
        mode = "exclusive" if gpu.compute_mode else "default"
        self._line(gpu.address, f"MIG {mig}; compute mode {mode}")

    def _show_binding(self, position: int) -> None:
        address = self._node.addresses[position]
        writes = sum(address in line for line in self._node.hardware.logged("writes"))
        names = [n for n, values in self._sandbox.devices().items() if values[_ADDRESS] == address]
        driver = self._node.kernel.driver_of(address)
        self._line(
            address, f"on {driver} after {writes} writes to sysfs; listed as {' '.join(names)}"
        )

    def _release(self, claims: list[ClaimRef]) -> None:
        self._heading("The pods end, and their claims are unprepared")
        for claim in claims:
            self._sandbox.unprepare(claim)
        self._line("CDI specs left", str(len(list(self._sandbox.cdi_dir.iterdir()))))
        self._show_settings(_DIVIDED)
        self._show_settings(_SHARED)
        self._show_binding(_ON_DEMAND)
        self._show_binding(_PREBOUND)

    def _show_container(self, container: Container) -> None:
        self._line("devices", " ".join(sorted(container.nodes)))
        self._line(
            "environment", " ".join(f"{key}={value}" for key, value in container.env.items())
        )
        for path, source in container.mounts.items():
            if path.endswith(("/nvidia-smi", "lib64/libcuda.so.1")):
                self._line("mount", f"{path} <- {source.removeprefix(str(self._node.root))}")
            elif path.endswith("-metadata.json"):
                device = json.loads(Path(source).read_bytes())["requests"][0]["devices"][0]
                self._line("metadata", f"pciBusID {device['attributes'][_ADDRESS]['string']}")
        self._line("mounts in all", str(len(container.mounts)))

    def _heading(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold green")

    def _line(self, label: str, text: str) -> None:
        self._console.print(f"  {label:16}{text}")

    def _table(self, columns: tuple[str, ...], rows: Sequence[tuple[object, ...]]) -> None:
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 2))
        for row in rows:
            table.add_row(*(str(cell or "-") for cell in row))
        self._console.print(table)
