"""Each claim's CDI spec, and the metadata files that it mounts."""

import fnmatch
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from pathlib import Path

import msgspec

from cdi import spec as cdi
from cdi.files import ensure_content, remove, remove_unfinished
from cdi.nvidia import NO_OTHER_GPUS
from plugin.claims import metadata
from plugin.claims.edits import DeviceEdits
from plugin.claims.go_specs import GoMetadataSpecs
from plugin.claims.plan import ClaimPlan, Phase, PlannedDevice
from plugin.inventory.snapshot import Snapshot
from plugin.model import DRIVER_NAME
from plugin.model.errors import Busy, PluginError
from plugin.model.opaque import VfioDeviceConfig

KIND = f"k8s.{DRIVER_NAME}/claim"
_FILE_PREFIX = KIND.replace("/", "-") + "_"
_GO_SUFFIX = ".yaml"


class Specs:
    """Writes and removes those files. An adopted claim's spec replaces the Go driver's."""

    def __init__(
        self,
        cdi_dir: Path,
        metadata_dir: Path,
        edits: DeviceEdits,
        step_edits: Callable[[ClaimPlan, PlannedDevice], cdi.Edits],
        *,
        pool: str,
        with_metadata: bool,
    ) -> None:
        self._cdi_dir = cdi_dir
        self._metadata_dir = metadata_dir
        self._step_edits = step_edits
        self._edits = edits
        self._pool = pool
        self._with_metadata = with_metadata
        remove_unfinished(cdi_dir)
        self._go_metadata = GoMetadataSpecs(cdi_dir, metadata_dir)

    def write(self, plan: ClaimPlan, snapshot: Snapshot) -> list[list[str]]:
        """Make the claim's files say what is true now, and return each device's CDI ids.

        Raises, and writes nothing, if a device does not exist.
        """
        uid = plan.uid
        files: dict[Path, bytes] = {}
        entries: dict[str, cdi.Edits] = {}
        names: list[list[str]] = []
        for device in plan.devices:
            name = f"{uid}-{device.name}"
            if device.allocation.admin and plan.phase != Phase.ADOPTED:
                name += "-admin"
            if name in entries:  # Two requests of one claim can be given the same GPU.
                name = f"{name}-{len(entries)}"
            entries[name] = self._device_edits(plan, device, snapshot)
            entries[name] += self._metadata_edits(plan, device, snapshot, files)
            names.append([name])

        common = cdi.Edits()
        needs_driver = [not device.is_passthrough for device in plan.devices]
        if any(needs_driver):
            driver = snapshot.require_driver()
            if all(needs_driver):
                common = driver.edits + driver.shared
            else:  # Common edits would also reach a container that has only the vfio devices.
                entries[f"{uid}-driver"] = driver.edits + driver.shared
                for group in compress(names, needs_driver):
                    group.append(f"{uid}-driver")

        listed = tuple(cdi.Device(name, edits) for name, edits in entries.items())
        spec = cdi.Spec(cdi.VERSION, KIND, listed, common).encode()
        try:
            for path, data in files.items():
                ensure_content(path, data)
            path = self._path(uid)
            # The Go driver's spec has the same ids. Side by side, each would void the other.
            if (theirs := self._path(uid, _GO_SUFFIX)).exists():
                ensure_content(theirs, spec)
                theirs.replace(path)
            ensure_content(path, spec)
        except OSError as error:
            raise PluginError(f"cannot write {path}: {error.strerror}; check the disk") from error
        return [
            [*(f"{KIND}={name}" for name in group), *device.extra_ids, *self._go_ids(plan, device)]
            for group, device in zip(names, plan.devices, strict=True)
        ]

    def delete_spec(self, uid: str) -> None:
        """Remove the spec alone, so that no new container starts with it."""
        for path in (self._path(uid), self._path(uid, _GO_SUFFIX)):
            try:
                remove(path)
            except OSError as error:
                message = f"cannot delete {path}: {error.strerror}; check the disk"
                raise PluginError(message) from error

    def remove(self, uid: str) -> None:
        self.delete_spec(uid)
        if (folder := self._metadata_dir / uid).exists():
            shutil.rmtree(folder, ignore_errors=True)
        self._go_metadata.remove(uid)

    def devices_named(self, uid: str) -> list[str]:
        """What follows the UID in the names of the devices in a claim's spec."""
        with suppress(OSError, msgspec.DecodeError):
            spec = msgspec.json.decode(self._path(uid).read_bytes(), type=cdi.Spec)
            return [device.name.removeprefix(f"{uid}-") for device in spec.devices]
        return []

    def exists(self, uid: str) -> bool:
        return self._path(uid).exists()

    def uids_on_disk(self) -> set[str]:
        with suppress(OSError):
            ours = fnmatch.filter(os.listdir(self._cdi_dir), f"{_FILE_PREFIX}*.json")
            return {name.removeprefix(_FILE_PREFIX).removesuffix(".json") for name in ours}
        return set()

    def _path(self, uid: str, suffix: str = ".json") -> Path:
        return self._cdi_dir / f"{_FILE_PREFIX}{uid}{suffix}"

    def _go_ids(self, plan: ClaimPlan, device: PlannedDevice) -> list[str]:
        if plan.phase != Phase.ADOPTED:
            return []
        return self._go_metadata.cdi_ids(plan.uid, device.allocation.parent_request)

    def _device_edits(
        self, plan: ClaimPlan, device: PlannedDevice, snapshot: Snapshot
    ) -> cdi.Edits:
        try:
            gpu = snapshot.gpu(device.address)
            listed = gpu.require_device(device.name)
            if gpu.rebind and not (device.is_passthrough and gpu.rebind.is_owned_by(plan.uid)):
                raise Busy(f"{gpu} is on VFIO for another request")
            if isinstance(device.config, VfioDeviceConfig):
                return self._edits.vfio(gpu, device.config.iommu) + self._step_edits(plan, device)
            if not listed.exists and (listed.placement or not device.allocation.admin):
                raise Busy(f"{device} does not exist while the GPU is divided as it is")
            assert gpu.facts
            instance = gpu.facts.mig.instance_at(listed.placement)
            edits = self._edits.gpu(gpu, snapshot.require_driver(), instance)
            gpu.require_files()
            return edits + self._step_edits(plan, device)
        except Busy:
            if not device.allocation.admin:
                raise
            return NO_OTHER_GPUS  # A monitor of all GPUs must start even if one is away.

    def _metadata_edits(
        self, plan: ClaimPlan, device: PlannedDevice, snapshot: Snapshot, files: dict[Path, bytes]
    ) -> cdi.Edits:
        """One file for each passthrough request, mounted along with its first device."""
        is_for_vm = device.is_passthrough and not device.allocation.admin
        if not is_for_vm or plan.phase == Phase.ADOPTED or not self._with_metadata:
            return cdi.Edits()
        request = device.allocation.parent_request
        if (path := self._metadata_dir / plan.uid / request / "metadata.json") in files:
            return cdi.Edits()
        of_request = (d for d in plan.devices if d.allocation.parent_request == request)
        listed = [snapshot.gpu(d.address).require_device(d.name) for d in of_request]
        files[path] = metadata.render(plan.claim, device.allocation.request, self._pool, listed)
        mount = cdi.Mount(str(path), metadata.container_path(plan.claim, request), ("ro", "bind"))
        return cdi.Edits(mounts=(mount,))
