"""Each claim's CDI spec, and the metadata files that it mounts."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from cdi import spec as cdi
from cdi.files import ensure_content, remove, remove_unfinished
from cdi.nvidia import NO_OTHER_GPUS
from plugin.claims import metadata
from plugin.claims.edits import DeviceEdits, mps_edits
from plugin.claims.plan import Grant, Plan
from plugin.host.mps import MpsFolder
from plugin.inventory.snapshot import Snapshot
from plugin.model import DRIVER_NAME
from plugin.model.errors import Busy, PluginError
from plugin.model.opaque import VfioDeviceConfig

KIND = f"k8s.{DRIVER_NAME}/claim"
_FILE_PREFIX = KIND.replace("/", "-") + "_"
_GO_SUFFIX = ".yaml"


class Specs:
    def __init__(
        self,
        cdi_dir: Path,
        metadata_dir: Path,
        mps_dir: Path,
        edits: DeviceEdits,
        *,
        pool: str,
        with_metadata: bool,
    ) -> None:
        self._cdi_dir = cdi_dir
        self._metadata_dir = metadata_dir
        self._mps_dir = mps_dir
        self._edits = edits
        self._pool = pool
        self._with_metadata = with_metadata
        remove_unfinished(cdi_dir)
        self._go_metadata: dict[str, list[Path]] = {}
        """The specs by which the Go driver mounts each claim's metadata files."""
        for path in cdi_dir.glob(f"{DRIVER_NAME}_metadata_*_*.json"):
            self._go_metadata.setdefault(path.name.split("_")[2], []).append(path)

    def write(self, plan: Plan, snapshot: Snapshot) -> list[list[str]]:
        """Make the claim's files say what is true now, and return each grant's CDI ids.

        Raises, and writes nothing, if a device does not exist.
        """
        uid = plan.claim.ref.uid
        files: dict[Path, bytes] = {}
        devices: dict[str, cdi.Edits] = {}
        names: list[list[str]] = []
        for grant in plan.grants:
            suffix = "-admin" if grant.allocation.admin and not plan.adopted else ""
            name = f"{uid}-{grant.allocation.device}{suffix}"
            if name in devices:  # Two requests of one claim can be given the same GPU.
                name = f"{name}-{len(devices)}"
            devices[name] = self._grant_edits(uid, grant, snapshot)
            devices[name] += self._metadata_edits(plan, grant, snapshot, files)
            names.append([name])

        common = cdi.Edits()
        on_driver = [not grant.is_passthrough for grant in plan.grants]
        if any(on_driver):
            snapshot.require_driver()
        if snapshot.driver and all(on_driver):
            common = snapshot.driver.edits + snapshot.driver.shared
        elif snapshot.driver and any(on_driver):
            # Common edits would also reach a container that has only the claim's vfio devices.
            devices[f"{uid}-driver"] = snapshot.driver.edits + snapshot.driver.shared
            names = [
                [*n, f"{uid}-driver"] if on else n for n, on in zip(names, on_driver, strict=True)
            ]

        listed = tuple(cdi.Device(name, edits) for name, edits in devices.items())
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
            [*(f"{KIND}={name}" for name in group), *grant.extra_ids, *self._go_ids(plan, grant)]
            for group, grant in zip(names, plan.grants, strict=True)
        ]

    def withdraw(self, uid: str) -> None:
        """Remove the spec alone, so that no new container starts with it."""
        for path in (self._path(uid), self._path(uid, _GO_SUFFIX)):
            try:
                remove(path)
            except OSError as error:
                message = f"cannot delete {path}: {error.strerror}; check the disk"
                raise PluginError(message) from error

    def remove(self, uid: str) -> None:
        self.withdraw(uid)
        if (folder := self._metadata_dir / uid).exists():
            shutil.rmtree(folder, ignore_errors=True)
        for spec in self._go_metadata.pop(uid, ()):
            with suppress(OSError, LookupError, TypeError, msgspec.DecodeError):
                edits = msgspec.json.decode(spec.read_bytes())["devices"][0]["containerEdits"]
                folder = Path(os.path.normpath(edits["mounts"][0]["hostPath"])).parent.parent
                if folder.parent == self._metadata_dir:
                    shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                spec.unlink()

    def devices_named(self, uid: str) -> list[str]:
        """What follows the UID in the names of the devices in a claim's spec."""
        with suppress(OSError, msgspec.DecodeError):
            spec = msgspec.json.decode(self._path(uid).read_bytes(), type=cdi.Spec)
            return [device.name.removeprefix(f"{uid}-") for device in spec.devices]
        return []

    def uids_on_disk(self) -> set[str]:
        with suppress(OSError):
            names = (name for name in os.listdir(self._cdi_dir) if name.startswith(_FILE_PREFIX))
            return {name[len(_FILE_PREFIX) : -5] for name in names if name.endswith(".json")}
        return set()

    def _path(self, uid: str, suffix: str = ".json") -> Path:
        return self._cdi_dir / f"{_FILE_PREFIX}{uid}{suffix}"

    def _go_ids(self, plan: Plan, grant: Grant) -> list[str]:
        """The id of an adopted request's metadata file, which the checkpoint leaves out."""
        name = f"{plan.claim.ref.uid}_{grant.allocation.parent_request}"
        found = plan.adopted and (self._cdi_dir / f"{DRIVER_NAME}_metadata_{name}.json").exists()
        return [f"{DRIVER_NAME}/metadata={name}"] if found else []

    def _grant_edits(self, uid: str, grant: Grant, snapshot: Snapshot) -> cdi.Edits:
        try:
            gpu = snapshot.gpu(grant.address)
            device = gpu.device(grant.allocation.device)
            if gpu.switch and not (grant.is_passthrough and gpu.switch.belongs_to(uid)):
                raise Busy(f"{gpu} is switched to VFIO for another request")
            if isinstance(grant.config, VfioDeviceConfig):
                return self._edits.vfio(gpu, grant.config.iommu)
            if not device.exists and (device.placement or not grant.allocation.admin):
                raise Busy(f"{grant} does not exist while the GPU is divided as it is")
            assert gpu.facts
            instance = gpu.facts.mig.instance_at(device.placement)
            edits = self._edits.gpu(gpu, snapshot.require_driver(), instance)
            gpu.require_files()
            return edits + mps_edits(MpsFolder(self._mps_dir / grant.mps)) if grant.mps else edits
        except Busy:
            if not grant.allocation.admin:
                raise
            return NO_OTHER_GPUS  # A monitor of all GPUs must start even if one is away.

    def _metadata_edits(
        self, plan: Plan, grant: Grant, snapshot: Snapshot, files: dict[Path, bytes]
    ) -> cdi.Edits:
        """One file for each passthrough request, mounted along with its first device."""
        passed = grant.is_passthrough and not grant.allocation.admin and not plan.adopted
        if not passed or not self._with_metadata:
            return cdi.Edits()
        request = grant.allocation.parent_request
        if (path := self._metadata_dir / plan.claim.ref.uid / request / "metadata.json") in files:
            return cdi.Edits()
        grants = [g for g in plan.grants if g.allocation.parent_request == request]
        devices = [snapshot.gpu(g.address).device(g.allocation.device) for g in grants]
        files[path] = metadata.render(plan.claim, grant.allocation.request, self._pool, devices)
        mount = cdi.Mount(str(path), metadata.container_path(plan.claim, request), ("ro", "bind"))
        return cdi.Edits(mounts=(mount,))
