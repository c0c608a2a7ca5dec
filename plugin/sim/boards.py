"""The GPU models that can be simulated. Their MIG profiles are from NVIDIA's MIG user guide."""

from msgspec import Struct


class SimProfile(Struct, frozen=True):
    """A MIG profile of a simulated GPU model."""

    number: int  # NVML's enum, by which it is asked for.
    id: int
    name: str
    limit: int  # Of instances.
    memory_mib: int
    multiprocessors: int
    engines: tuple[int, int, int, int]  # Copy, decoder, JPEG and optical flow.
    size: int
    starts: tuple[int, ...]

    @property
    def slices(self) -> int:
        return int(self.name[0])


class Board(Struct, frozen=True):
    """A GPU model: the properties that all its cards share."""

    product: str
    pci_name: str
    device_id: int
    architecture: int  # NVML's enum, as is `brand`.
    compute_capability: tuple[int, int]
    memory_mib: int
    brand: int = 14
    profiles: tuple[SimProfile, ...] = ()
    has_time_slices: bool = True


_SEVEN = tuple(range(7))
_H100_PROFILES = (
    SimProfile(0, 19, "1g.10gb", 7, 9984, 16, (1, 1, 1, 0), 1, _SEVEN),
    SimProfile(7, 20, "1g.10gb+me", 1, 9984, 16, (1, 1, 1, 1), 1, _SEVEN),
    SimProfile(9, 15, "1g.20gb", 4, 20096, 26, (1, 1, 1, 0), 2, (0, 2, 4, 6)),
    SimProfile(1, 14, "2g.20gb", 3, 20096, 32, (2, 2, 2, 0), 2, (0, 2, 4)),
    SimProfile(2, 9, "3g.40gb", 2, 40448, 60, (3, 3, 3, 0), 4, (0, 4)),
    SimProfile(3, 5, "4g.40gb", 1, 40448, 64, (4, 4, 4, 0), 4, (0,)),
    SimProfile(4, 0, "7g.80gb", 1, 81152, 132, (8, 7, 7, 1), 8, (0,)),
)
_A100_PROFILES = (
    SimProfile(0, 19, "1g.5gb", 7, 4864, 14, (1, 0, 0, 0), 1, _SEVEN),
    SimProfile(7, 20, "1g.5gb+me", 1, 4864, 14, (1, 1, 1, 1), 1, _SEVEN),
    SimProfile(9, 15, "1g.10gb", 4, 9856, 14, (1, 1, 0, 0), 2, (0, 2, 4, 6)),
    SimProfile(1, 14, "2g.10gb", 3, 9856, 28, (2, 1, 0, 0), 2, (0, 2, 4)),
    SimProfile(2, 9, "3g.20gb", 2, 19968, 42, (3, 2, 0, 0), 4, (0, 4)),
    SimProfile(3, 5, "4g.20gb", 1, 19968, 56, (4, 2, 0, 0), 4, (0,)),
    SimProfile(4, 0, "7g.40gb", 1, 40192, 98, (7, 5, 1, 1), 8, (0,)),
)

H100 = Board(
    "NVIDIA H100 80GB HBM3", "GH100 [H100 SXM5 80GB]", 0x2330, 9, (9, 0), 81559, 14, _H100_PROFILES
)
A100 = Board(
    "NVIDIA A100-SXM4-40GB", "GA100 [A100 SXM4 40GB]", 0x20B0, 7, (8, 0), 40960, 14, _A100_PROFILES
)
P4 = Board("Tesla P4", "GP104GL [Tesla P4]", 0x1BB3, 4, (6, 1), 7680, 2, has_time_slices=False)
