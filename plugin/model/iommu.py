"""Decides whether a GPU's IOMMU group lets it be passed through to a VM."""

from collections.abc import Sequence

from msgspec import Struct

from plugin.model.gpu import Card, is_vfio_driver

NO_IOMMU = "there is no IOMMU; enable it in the firmware and, on Intel, boot with intel_iommu=on"


class Function(Struct, frozen=True):
    """A PCI function that shares the GPU's card or its IOMMU group."""

    address: str
    driver: str | None
    on_card: bool
    in_group: bool
    is_gpu: bool

    @property
    def in_host_use(self) -> bool:
        """Whether its driver may use DMA, which makes VFIO refuse the whole group."""
        return self.driver not in (None, "pci-stub", "pcieport") and not is_vfio_driver(self.driver)


def obstacle(card: Card, neighbours: Sequence[Function], *, may_move: bool) -> str:
    """Return why the GPU cannot be passed through, or an empty string if it can.

    With `may_move`, the card's other functions are no obstacle, since we may rebind them too.
    """
    if card.iommu_group is None:
        return NO_IOMMU
    for function in neighbours:
        if not function.in_group:
            continue
        shared = f"{function.address} is in its IOMMU group {card.iommu_group}"
        if function.is_gpu and function.driver is not None:
            return f"the GPU at {shared}, and a group has one owner; unbind it or enable ACS"
        if function.in_host_use and not (may_move and function.on_card):
            return f"{shared} and is in use by {function.driver}; bind it to vfio-pci"
    return ""
