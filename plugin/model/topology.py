"""How close GPUs are to each other, and which of them a pod should get."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from plugin.model.gpu import NVSWITCH, Card

_MAX_COMBINATIONS = 20_000

Links = Mapping[str, int]


def closeness(a: Card, a_links: Links, b: Card, b_links: Links) -> int:
    """Any NVLink outweighs every PCIe path."""
    links = a_links.get(b.address, 0) or min(a_links.get(NVSWITCH, 0), b_links.get(NVSWITCH, 0))
    shared = len(set(a.pci_path) & set(b.pci_path))
    if shared > 1:  # Below one root port, and so below one switch or several.
        pcie = 50 if a.pci_path[:-1] == b.pci_path[:-1] else 40
    else:
        pcie = 30 if shared else 20 if a.numa_node == b.numa_node else 10
    return 100 * links + pcie


def closest_group(
    available: Collection[str], required: Sequence[str], size: int, score: Callable[[str, str], int]
) -> list[str]:
    """The best-connected group. Among equals, the one that leaves the best for later pods."""
    free = sorted(set(available) - set(required))
    everyone = [*required, *free]
    scores = {(a, b): score(a, b) for a, b in itertools.permutations(everyone, 2)}
    ties = {a: sum(scores[a, b] for b in everyone if a != b) for a in everyone}

    def merit(group: Sequence[str]) -> tuple[int, int]:
        inside = sum(map(scores.__getitem__, itertools.combinations(group, 2)))
        return inside, -sum(map(ties.__getitem__, group))

    chosen = list(required)
    while free and (missing := min(size - len(chosen), len(free))) > 0:
        step = missing if math.comb(len(free), missing) <= _MAX_COMBINATIONS else 1
        best = max(itertools.combinations(free, step), key=lambda more: merit([*chosen, *more]))
        chosen += best
        free = [name for name in free if name not in best]
    return chosen


def choose_replicas(
    parents: Mapping[str, str],
    available: Collection[str],
    required: Sequence[str],
    size: int,
    *,
    packed: bool,
) -> list[str]:
    """One at a time, from the parent with the fewest in use, or with `packed` the most."""
    chosen, free = list(required), sorted(set(available) - set(required))
    in_use = Counter(parents[name] for name in parents.keys() - set(free))
    while free and len(chosen) < size:
        best = (max if packed else min)(free, key=lambda name: in_use[parents[name]])
        chosen.append(best)
        free.remove(best)
        in_use[parents[best]] += 1
    return chosen


def nvlink_domains(links: Mapping[str, Links]) -> dict[str, str]:
    """For each linked GPU, the lowest address among those that NVLink joins it to."""
    groups: list[set[str]] = []
    for address, peers in links.items():
        group = {address, *(peer for peer in peers if peer == NVSWITCH or peer in links)}
        joined = [other for other in groups if other & group]
        groups = [other for other in groups if other not in joined] + [group.union(*joined)]
    linked = (group for group in groups if len(group) > 1)
    return {address: min(group) for group in linked for address in group - {NVSWITCH}}


def path_name(score: int) -> str:
    """A closeness in the terms of `nvidia-smi topo -m`."""
    links, pcie = divmod(score, 100)
    return f"NV{links}" if links else {50: "PIX", 40: "PXB", 30: "PHB", 20: "NODE"}.get(pcie, "SYS")
