"""Faults on a simulated node, and what a cluster sees of them."""

from plugin.sim.opens import is_held

XID, LOST = "gpu.nvidia.com/xid", "gpu.nvidia.com/gpu-lost"


def taints(sandbox):
    """Each tainted device's taint, as kubectl writes one."""
    devices = (device for item in sandbox.slices() for device in item["spec"].get("devices", []))
    return {
        device["name"]: f"{taint['key']}={taint.get('value', '')}:{taint['effect']}"
        for device in devices
        for taint in device.get("taints", [])
    }


def wait_for_xids(sandbox, xids):
    """Until exactly these devices are tainted, each with its XID; None for a lost GPU."""
    wanted = {n: f"{XID if xid else LOST}={xid or ''}:NoSchedule" for n, xid in xids.items()}
    sandbox.wait_for(lambda: taints(sandbox) == wanted, f"the taints {wanted}")


def nvml_calls(node, kind, address):
    """How often the GPU has seen an `open`, a `watch` or a `checkup`."""
    return node.hardware.logged("nvml").count(f"{kind} {address}")


def wait_for_probes(node, sandbox, address):
    """Until a probe that began after this call has been acted on."""
    wanted = nvml_calls(node, "checkup", address) + 3
    sandbox.wait_for(lambda: nvml_calls(node, "checkup", address) >= wanted, f"probes of {address}")


def wait_for_failed_probe(sandbox, address, words=""):
    line = f"({address}) failed a probe: {words}"
    seen = sandbox.log.count(line)
    sandbox.wait_for(lambda: sandbox.log.count(line) > seen, line)


def alter(node, address, **fields):
    with node.hardware.edit() as state:
        for name, value in fields.items():
            setattr(state.gpus[address], name, value)


def persistent(gpus):
    """In persistence mode, without which a reset cannot be told by the energy counter."""
    for gpu in gpus:
        gpu.persistence = "kernel"
    return gpus


def is_open(node, address):
    return is_held(f"{node.kernel.dev}/nvidia{node.minor_of(address)}")


def remove_device_file(node, name):
    """On a host that has no nvidia-modprobe to make it again."""
    with node.hardware.edit() as state:
        state.has_modprobe = False
    (node.kernel.dev / name).unlink()
