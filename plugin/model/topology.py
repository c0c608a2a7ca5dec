"""Scores how closely GPUs are connected, and chooses which of them a pod should get."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from plugin.model.gpu import NVSWITCH, Card

_MAX_COMBINATIONS = 20_000
_NVLINK_SCORE = 100
_PCIE_SCORES = {"PIX": 50, "PXB": 40, "PHB": 30, "NODE": 20, "SYS": 10}
_PCIE_PATHS = {score: name for name, score in _PCIE_SCORES.items()}

Links = Mapping[str, int]


def closeness(a: Card, a_links: Links, b: Card, b_links: Links) -> int:
    """Score the path between two GPUs; higher is closer. Any NVLink outweighs every PCIe path."""
    links = a_links.get(b.address, 0) or min(a_links.get(NVSWITCH, 0), b_links.get(NVSWITCH, 0))
    return _NVLINK_SCORE * links + _PCIE_SCORES[_pcie_path(a, b)]


def _pcie_path(a: Card, b: Card) -> str:
    shared = len(set(a.pci_path) & set(b.pci_path))
    if shared > 1:  # Below one root port, and so below one switch or several.
        return "PIX" if a.pci_path[:-1] == b.pci_path[:-1] else "PXB"
    if shared:
        return "PHB"
    return "NODE" if a.numa_node == b.numa_node else "SYS"


def closest_group(
    available: Collection[str], required: Sequence[str], size: int, score: Callable[[str, str], int]
) -> list[str]:
    """Choose the best-connected group. Among equals, leave the best GPUs for later pods."""
    free = sorted(set(available) - set(required))
    everyone = [*required, *free]
    scores = {(a, b): score(a, b) for a, b in itertools.permutations(everyone, 2)}
    totals = {a: sum(scores[a, b] for b in everyone if a != b) for a in everyone}

    def merit(group: Sequence[str]) -> tuple[int, int]:
        inside = sum(scores[pair] for pair in itertools.combinations(group, 2))
        return inside, -sum(totals[name] for name in group)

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
    """Choose replicas one by one from the least used device, or with `packed` the most used."""
    chosen = list(required)
    free = sorted(set(available) - set(required))
    pick = max if packed else min
    in_use = Counter(parents[name] for name in parents.keys() - set(free))
    while free and len(chosen) < size:
        best = pick(free, key=lambda name: in_use[parents[name]])
        chosen.append(best)
        free.remove(best)
        in_use[parents[best]] += 1
    return chosen


def nvlink_domains(links: Mapping[str, Links]) -> dict[str, str]:
    """Map each GPU with NVLinks to the lowest address among the GPUs that they join it to."""
    groups: list[set[str]] = []
    for address, peers in links.items():
        group = {address, *(peer for peer in peers if peer == NVSWITCH or peer in links)}
        joined = [other for other in groups if other & group]
        groups = [other for other in groups if other not in joined] + [group.union(*joined)]
    linked = (group for group in groups if len(group) > 1)
    return {address: min(group) for group in linked for address in group - {NVSWITCH}}


def path_name(score: int) -> str:
    """Name a closeness score as `nvidia-smi topo -m` does."""
    links, pcie = divmod(score, _NVLINK_SCORE)
    return f"NV{links}" if links else _PCIE_PATHS.get(pcie, "SYS")
