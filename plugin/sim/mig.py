"""Simulates MIG, and refuses the same changes that real hardware refuses."""

import itertools
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from plugin.sim.boards import SimProfile
from plugin.sim.hardware import Failure, Hardware, SimGpu, SimInstance, minor_of

CAPS_MAJOR = 61  # Set aside for local use.
HOPPER = 9


def profile_of(gpu: SimGpu, key: str | int) -> SimProfile:
    """Return the GPU's profile with this name or id."""
    for profile in gpu.board.profiles:
        if key in (profile.name, profile.id):
            return profile
    raise Failure("INVALID_ARGUMENT")


def instance_of(gpu: SimGpu, gi: int) -> SimInstance:
    for instance in gpu.instances:
        if instance.gi == gi:
            return instance
    raise Failure("NOT_FOUND")


def uuid_of(gpu: SimGpu, instance: SimInstance) -> str:
    return (
        f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, f'{gpu.uuid}/{instance.profile}/{instance.start}')}"
    )


class Mig:
    """Changes the MIG mode and instances of one simulated GPU."""

    def __init__(self, hardware: Hardware, address: str) -> None:
        self._hardware = hardware
        self._address = address

    def set_mode(self, enabled: bool, *, others_attached: bool = False) -> bool:
        """Return whether the mode took effect. If not it is pending, as always before Hopper."""
        with self._edit(f"mode {enabled}") as gpu:
            if not gpu.board.profiles:
                raise Failure("NOT_SUPPORTED")
            if gpu.instances and not enabled:
                raise Failure("IN_USE")
            if gpu.board.architecture >= HOPPER and not others_attached:
                gpu.mig_enabled = enabled
            gpu.mig_pending = None if gpu.mig_enabled == enabled else enabled
            return gpu.mig_pending is None

    def create(self, profile: str | int, start: int) -> int:
        """A GPU instance with its compute instance, as `nvidia-smi mig -cgi -C` makes."""
        gi = self.create_gpu_instance(profile, start)
        self.create_compute_instance(gi)
        return gi

    def destroy(self, gi: int) -> None:
        self.destroy_compute_instance(gi)
        self.destroy_gpu_instance(gi)

    def create_gpu_instance(self, key: str | int, start: int) -> int:
        with self._edit(f"create {key} at {start}") as gpu:
            profile = profile_of(gpu, key)
            if not gpu.mig_enabled:
                raise Failure("NOT_SUPPORTED")
            if start not in profile.starts:
                raise Failure("INVALID_ARGUMENT")
            others = [(other.start, profile_of(gpu, other.profile)) for other in gpu.instances]
            overlaps = any(at < start + profile.size and start < at + p.size for at, p in others)
            too_many = sum(p == profile for _, p in others) >= profile.limit
            if overlaps or too_many or profile.slices + sum(p.slices for _, p in others) > 7:
                raise Failure("INSUFFICIENT_RESOURCES")
            gi = next(n for n in itertools.count(1) if n not in {i.gi for i in gpu.instances})
            gpu.instances.append(SimInstance(gi, profile.name, start))
            return gi

    def create_compute_instance(self, gi: int, slices: int = 0) -> None:
        with self._edit(f"fill {gi}") as gpu:
            instance = instance_of(gpu, gi)
            if instance.compute_slices:
                raise Failure("INSUFFICIENT_RESOURCES")
            instance.compute_slices = slices or profile_of(gpu, instance.profile).slices

    def destroy_compute_instance(self, gi: int) -> None:
        with self._edit(f"empty {gi}") as gpu:
            if (instance := instance_of(gpu, gi)).busy:
                raise Failure("IN_USE")
            instance.compute_slices = 0

    def destroy_gpu_instance(self, gi: int) -> None:
        with self._edit(f"destroy {gi}") as gpu:
            if (instance := instance_of(gpu, gi)).compute_slices:
                raise Failure("IN_USE")
            gpu.instances.remove(instance)

    @contextmanager
    def _edit(self, what: str) -> Iterator[SimGpu]:
        with self._hardware.lock("mig"):
            with self._hardware.edit() as state:
                yield (gpu := state.gpus[self._address])
            self._hardware.log("changes", f"{self._address} mig {what}")
            show_in_proc(self._hardware, gpu)


def show_in_proc(hardware: Hardware, gpu: SimGpu) -> None:
    """List a capability in /proc for each GPU instance and compute instance, as the driver does."""
    if (minor := minor_of(hardware.root / "sys", gpu.address)) is None:
        return
    folder = hardware.root / f"proc/driver/nvidia/capabilities/gpu{minor}/mig"
    wanted = {folder / f"gi{i.gi}": minor * 135 + i.gi * 9 + 3 for i in gpu.instances}
    wanted |= {
        folder / f"gi{i.gi}/ci0": wanted[folder / f"gi{i.gi}"] + 1
        for i in gpu.instances
        if i.compute_slices
    }
    for stale in {*folder.glob("gi*"), *folder.glob("gi*/ci*")} - wanted.keys():
        shutil.rmtree(stale, ignore_errors=True)
    for path, number in wanted.items():
        if not path.exists():
            path.mkdir(parents=True)
            (path / "access").write_text(f"DeviceFileMinor: {number}\nDeviceFileMode: 292\n")
