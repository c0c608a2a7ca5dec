"""What a snapshot means for the node's status."""

from collections.abc import Callable, Iterator, Mapping

from cdi.root import Root
from plugin.config.settings import Settings
from plugin.host.nvml.client import NvmlError
from plugin.inventory.snapshot import GpuSnapshot, Snapshot
from plugin.model.availability import Reason
from plugin.model.errors import PluginError
from plugin.model.gpu import NVIDIA_DRIVER, is_vfio_driver
from plugin.model.iommu import NO_IOMMU
from plugin.model.mig import Mig
from plugin.model.roles import DRA
from plugin.runtime.status import Problem, Summary

_PLATFORMS = {
    "/dev/dxg": "WSL2",
    "/etc/nv_tegra_release": "Jetson (Tegra)",
    "/dev/nvhost-ctrl-gpu": "Jetson (Tegra)",
}
_INIT_ERRORS = ("DriverMissing", "NoGpus", "UnsupportedPlatform", "ConfigMissing", "ConfigInvalid")
_EXPLAINED_ELSEWHERE = (Reason.NVML_PENDING, Reason.CONFIG_UNREAD, Reason.DEVICE_FILE_MISSING)
"""These pass by themselves, or have a problem of their own if they do not."""


def no_gpus(host: Root) -> Problem:
    for marker, platform in _PLATFORMS.items():
        if host.exists(marker):
            message = f"{platform} is not supported: its GPU is not an NVIDIA PCI device"
            return Problem("UnsupportedPlatform", message, blocking=True)
    return Problem("NoGpus", "no NVIDIA GPU is on the PCI bus")


def gpu_problems(
    snapshot: Snapshot,
    answers: Mapping[str, object],
    *,
    module_loaded: bool,
    where_searched: Callable[[], str],
) -> Iterator[Problem]:
    """One bad GPU is reported. Only a fault of the driver as a whole makes the node not ready."""
    gpus = [gpu for gpu in snapshot.gpus.values() if not gpu.role.exclude]
    in_need = [gpu for gpu in gpus if not is_vfio_driver(gpu.binding.driver) and not gpu.rebind]
    answered = [answer for answer in answers.values() if answer is not None]
    errors = [answer for answer in answered if isinstance(answer, NvmlError)]
    all_answers_failed = errors == answered
    kinds = {error.kind for error in errors} if all_answers_failed else set()

    waiting = None
    if snapshot.driver is None:
        waiting = where_searched() if in_need else None
    elif not module_loaded and all(gpu.binding.driver != NVIDIA_DRIVER for gpu in gpus):
        waiting = "the nvidia kernel module is not loaded"
    elif kinds == {"driver"}:
        waiting = str(errors[0])
    if waiting and in_need:
        yield Problem("DriverMissing", f"waiting for the NVIDIA driver: {waiting}", blocking=True)
        gpus = [gpu for gpu in gpus if gpu not in in_need]
    elif in_need and (kinds == {"worker"} or _all_fail(errors, answers)):
        yield Problem("NvmlUnavailable", f"NVML cannot query any GPU: {errors[0]}", blocking=True)

    for gpu in gpus:
        yield from _problems_of(gpu)
    by_default = [gpu for gpu in gpus if gpu.role.passthrough == "prebound"]
    if by_default and all(gpu.card.iommu_group is None for gpu in by_default):
        yield Problem("PassthroughOff", f"no GPU can be passed through: {NO_IOMMU}", expected=True)


def setup_problems(snapshot: Snapshot, settings: Settings, why_shared: str) -> Iterator[Problem]:
    """What the node does without, for want of a right or a program."""
    on_nvidia = [g for g in snapshot.gpus.values() if g.binding.driver == NVIDIA_DRIVER]
    apis = {gpu.role.api for gpu in on_nvidia if not gpu.role.exclude}
    if why_shared and len(on_nvidia) > 1:
        message = (
            f"all GPUs share one NVML worker ({why_shared}), so each is held open while any is in "
            "use, and one that hangs withdraws them all; run privileged"
        )
        yield Problem("GpusNotIsolated", message)
    writes_specs = DRA in apis or (apis and settings.uses_cdi)
    is_wanted = writes_specs and "all" not in settings.cdi_disable_hooks
    if is_wanted and snapshot.driver and not snapshot.driver.has_hook:
        message = (
            "there is no nvidia-cdi-hook, so a container's linker cache lacks the driver, and may "
            "give it an older libcuda; use an image with the hook, or set --nvidia-cdi-hook-path"
        )
        yield Problem("HookMissing", message)


def require_good_start(status: Summary) -> None:
    """For `--fail-on-init-error`: raise for what would make NVIDIA's device plugin exit."""
    for problem in status.problems:
        if problem.reason in _INIT_ERRORS:
            raise PluginError(f"{problem.message} (with FAIL_ON_INIT_ERROR=false we would wait)")


def _problems_of(gpu: GpuSnapshot) -> Iterator[Problem]:
    if gpu.next_role:
        yield Problem("RolePending", f"{gpu} keeps its role until it is free")
    if gpu.facts and gpu.availability.is_usable and not gpu.awaits_nvml:
        yield from _mig_problems(gpu, gpu.facts.mig)
    reason, message = gpu.availability.reason, gpu.availability.message
    if reason == Reason.UNHEALTHY:
        yield Problem("GpuUnhealthy", f"{gpu} is withdrawn: {message}")
    elif reason not in (Reason.AVAILABLE, *_EXPLAINED_ELSEWHERE) and not gpu.awaits_nvml:
        yield Problem("GpuUnavailable", f"{gpu} is not on offer: {message}")
    elif gpu.obstacle and not gpu.rebind:
        yield Problem("PassthroughOff", f"{gpu} cannot be passed through: {gpu.obstacle}")


def _all_fail(errors: list[NvmlError], answers: Mapping[str, object]) -> bool:
    """Whether NVML is silent about all of several GPUs. Then they are not to blame."""
    silent = all(error.kind in ("timeout", "ended", "worker") for error in errors)
    return silent and len(errors) == len(answers) > 1


def _mig_problems(gpu: GpuSnapshot, mig: Mig) -> Iterator[Problem]:
    if mig.pending != mig.enabled:
        mode = "on" if mig.pending else "off"
        yield Problem("ResetNeeded", f"{gpu} needs a reset before its MIG mode turns {mode}")
    for instance in mig.instances:
        if not instance.uuid:
            yield Problem(
                "InstanceUnusable",
                f"GPU instance {instance.gi} of {gpu} is not on offer; give it one compute "
                "instance that spans it",
            )
