"""Many claim cycles against one daemon, which must end no larger than it was once warm."""

import argparse
import itertools
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from plugin.model.errors import PluginError
from plugin.sim.sandbox import Sandbox
from tests.rigs.model.world import KINDS, allocate, build_node

CHEAP = ("bystander", "pre-bound", "whole", "pre-bound", "share", "undivided")
COSTLY = ("on-demand", "mig-1g", "sliced", "mig-3g", "sliced-share")
COSTLY_EVERY = 200
SAMPLES, WARM_UP_SAMPLES = 10, 2
MEMORY = "memory KiB"
# Pools of threads and of connections fill up on demand.
# One lost for each costly claim of a kind would make 8.
ALLOWED_GROWTH = {MEMORY: 4096, "descriptors": 4, "threads": 4, "children": 0, "files": 0}
# Memory steps up by 1 MiB when Python moves its table of interned strings, which pathlib wears out.
# A leak shows in most samples.
ALLOWED_BYTES_PER_CYCLE = 128


def measure(sandbox: Sandbox) -> dict[str, int]:
    process = Path(f"/proc/{sandbox.process.pid}")
    status = (process / "status").read_text()
    tasks = list((process / "task").iterdir())
    return {
        MEMORY: int(re.search(r"RssAnon:\s+(\d+)", status)[1]),
        "descriptors": len(os.listdir(process / "fd")),
        "threads": len(tasks),
        "children": sum(len((task / "children").read_text().split()) for task in tasks),
        "files": sum(len(list(f.rglob("*"))) for f in (sandbox.data_dir, sandbox.cdi_dir)),
    }


def sample(sandbox: Sandbox) -> dict[str, int]:
    """The least of several looks, since a probe or a connection may be just ending."""
    looks = []
    while len(looks) < 10:
        time.sleep(0.1)
        try:
            looks.append(measure(sandbox))
        except (FileNotFoundError, ProcessLookupError):  # A thread ended as it was read.
            if sandbox.process.poll() is not None:
                sys.exit(f"the daemon has exited:\n{sandbox.log[-4000:]}")
    return {name: min(look[name] for look in looks) for name in ALLOWED_GROWTH}


def soak(sandbox: Sandbox, cycles: int) -> list[dict[str, int]]:
    cheap, costly, samples = itertools.cycle(CHEAP), itertools.cycle(COSTLY), []
    print(*(f"{name:>12}" for name in ("cycles", *ALLOWED_GROWTH)))
    for cycle in range(1, cycles + 1):
        kind = KINDS[next(cheap if cycle % COSTLY_EVERY else costly)]
        claim = allocate(sandbox, f"claim-{cycle}", kind)
        try:
            sandbox.prepare(claim)
        except PluginError as error:  # A starved machine misses deadlines; the kubelet retries.
            print(f"trying once more: {error}", *sandbox.log.splitlines()[-5:], sep="\n")
            sandbox.prepare(claim)
        sandbox.unprepare(claim)
        sandbox.api.objects.delete("resourceclaims/default", claim.name)
        if cycle % (cycles // SAMPLES) == 0:
            samples.append(sample(sandbox))
            print(*(f"{value:>12}" for value in (cycle, *samples[-1].values())), flush=True)
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=10_000)
    cycles = parser.parse_args().cycles
    if cycles < (least := COSTLY_EVERY * len(COSTLY) * SAMPLES // WARM_UP_SAMPLES):
        parser.error(f"the warm-up must see every kind of claim, which takes --cycles {least}")
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        node, flag = build_node(Path(root))
        with closing(Sandbox(Path(root), node.environment)) as sandbox:
            sandbox.start(flag)
            samples = soak(sandbox, cycles)
    warm, last = samples[WARM_UP_SAMPLES - 1], samples[-1]
    grown = [name for name, most in ALLOWED_GROWTH.items() if last[name] - warm[name] > most]
    for name in grown:
        print(f"not flat: {name} went from {warm[name]} to {last[name]}")
    pairs = itertools.pairwise(samples[WARM_UP_SAMPLES - 1 :])
    drift = statistics.median(b[MEMORY] - a[MEMORY] for a, b in pairs) * 1024 * SAMPLES / cycles
    print(f"median growth: {drift:.0f} bytes a cycle, of {ALLOWED_BYTES_PER_CYCLE} allowed")
    return bool(grown) or drift > ALLOWED_BYTES_PER_CYCLE


if __name__ == "__main__":
    sys.exit(main())
