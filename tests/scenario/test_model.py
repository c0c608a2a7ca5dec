"""Random histories of claims, crashes, faults and an administrator's work break no promise."""

import os

from tests.rigs.model.machine import search


def test_the_promises_hold_after_every_step():
    search(int(os.environ.get("MODEL_SEED", "0")), int(os.environ.get("MODEL_EXAMPLES", "4")))
