"""What a container needs in order to use one device."""

from cdi.nvidia import NO_OTHER_GPUS, capability_node, device_nodes, drm_links, extra_edits
from cdi.root import Root
from cdi.spec import DeviceNode, Edits
from plugin.host.driver import Driver
from plugin.host.proc import Proc
from plugin.host.sysfs import Sysfs
from plugin.inventory.snapshot import GpuSnapshot
from plugin.model.errors import Busy
from plugin.model.mig import Instance
from plugin.model.opaque import Iommu


class DeviceEdits:
    """Builds the CDI edits of single devices, for both APIs."""

    def __init__(self, host: Root, sysfs: Sysfs, proc: Proc) -> None:
        self._host = host
        self._sysfs = sysfs
        self._proc = proc

    def gpu(self, gpu: GpuSnapshot, driver: Driver, instance: Instance | None = None) -> Edits:
        """A whole GPU, or one MIG instance of it."""
        assert gpu.facts
        minor = gpu.facts.minor
        edits = device_nodes(driver.dev_root, [own := f"/dev/nvidia{minor}"])
        if not edits.device_nodes:
            raise Busy(
                f"{gpu}: {driver.dev_root.on_host(own)} does not exist; run nvidia-smi on the "
                "host to create it, or set --nvidia-dev-root"
            )
        if instance is None or gpu.facts.mig.profile(instance.placement).has_graphics:
            edits += (drm := device_nodes(driver.dev_root, self._sysfs.drm_nodes(gpu.address)))
            if driver.link_hook:
                edits += drm_links(driver.link_hook, gpu.address, drm)
        if instance:
            for numbers in self._proc.mig_capabilities(minor, instance.gi, instance.ci):
                edits += capability_node(driver.dev_root, *numbers)
        return edits

    def extra(self, name: str, driver: Driver) -> Edits:
        """`gdrcopy`, `gds` or `mofed`; empty if the host has none of its devices."""
        return extra_edits(name, driver.files.root, driver.dev_root, self._host)

    def vfio(self, gpu: GpuSnapshot, iommu: Iommu) -> Edits:
        if not gpu.binding.vfio_ready:
            raise Busy(f"{gpu} has left VFIO: it is bound to {gpu.binding.driver or 'no driver'}")
        device, api = f"/dev/vfio/{gpu.card.iommu_group}", "/dev/vfio/vfio"
        iommufd = iommu.backend_policy == "PreferIommuFD" and self._host.exists("/dev/iommu")
        # This device's number follows the order of binding, so it is never remembered.
        if iommufd and (name := self._sysfs.vfio_cdev(gpu.address)):
            device, api = f"/dev/vfio/devices/{name}", "/dev/iommu"
        paths = [device, api] if iommu.enable_api_device else [device]
        for path in paths:
            if not self._host.exists(path):
                raise Busy(f"{gpu}: {path} does not exist on the host; check --host-root")
        nodes = tuple(DeviceNode(path, self._host.on_host(path)) for path in paths)
        return NO_OTHER_GPUS + Edits(device_nodes=nodes)
