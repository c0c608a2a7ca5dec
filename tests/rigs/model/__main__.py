"""Shows that the machine has teeth: each mutation must be caught breaking its own promise."""

import argparse
import sys
import time

from hypothesis.errors import FlakyFailure

from tests.rigs.model.machine import Machine, search
from tests.rigs.model.promises import NVIDIA, VFIO, Broken
from tests.rigs.model.world import DIVIDED, ON_DEMAND, PREBOUND, SHARED

PATIENCE = 20
_PLAIN, _BOTH = ("begin", "whole", "pre-bound"), ("begin", "on-demand", "mig-1g")
_DIVIDED = ("begin", "whole", "mig-1g")
# By mutation: the promise that it breaks, and steps that show it.
CASES = {
    "vfio_is_for_ever": (1, [_PLAIN, ("rebind", PREBOUND, NVIDIA)]),
    "intent_stays_in_memory": (2, [_BOTH]),
    "undo_clears_every_instance": (3, [_DIVIDED, ("divide", 6), ("unprepare", 1, False)]),
    "holders_are_not_checked": (4, [_PLAIN, ("prepare", "pre-bound")]),
    "a_record_is_enough": (5, [_PLAIN, ("swap_driver", None), ("prepare_all_again", False)]),
    "unprepare_reads_the_claim": (6, [_PLAIN, ("unprepare", 0, True)]),
    "one_lock_for_the_node": (7, [_PLAIN, ("hang", DIVIDED, False)]),
    "faults_are_not_published": (8, [_PLAIN, ("log_xid", SHARED, 109)]),
    "mig_excludes_passthrough": (9, [_BOTH]),
    "idle_gpus_are_watched": (
        10,
        [_PLAIN, ("prepare", "sliced-share"), ("rebind", ON_DEMAND, VFIO)],
    ),
}


def play(mutation: str | None, steps: list[tuple]) -> None:
    machine = Machine(mutation, PATIENCE)
    try:
        for name, *arguments in steps:
            getattr(machine, name)(*arguments)
            machine.promises_hold()
    finally:
        machine.teardown()


def is_caught(mutation: str, seed: int | None, examples: int) -> bool:
    (promise, steps), began = CASES[mutation], time.monotonic()
    try:
        if seed is None:
            play(mutation, steps)
        else:
            search(seed, examples, mutation=mutation, patience=PATIENCE)
    except (Broken, FlakyFailure) as error:  # A race need not go the same way when replayed.
        broken = error.exceptions[0] if isinstance(error, FlakyFailure) else error
        print(f"{mutation}, after {time.monotonic() - began:.0f} s: {broken}", flush=True)
        return isinstance(broken, Broken) and broken.promise == promise
    print(f"{mutation} was not caught", flush=True)
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mutations", nargs="*", metavar="MUTATION", help=", ".join(CASES))
    parser.add_argument("--seed", type=int, help="search at random, rather than take fixed steps")
    parser.add_argument("--examples", type=int, default=10, help="how long to search")
    options = parser.parse_args()
    if unknown := set(options.mutations) - CASES.keys():
        parser.error(f"no such mutation: {', '.join(unknown)}")
    caught = [is_caught(m, options.seed, options.examples) for m in options.mutations or CASES]
    return not all(caught)


if __name__ == "__main__":
    sys.exit(main())
