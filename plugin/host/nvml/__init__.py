"""Runs NVML in worker processes, outside the daemon.

NVML opens every GPU that it can see, whichever it is asked about. It can hang on a lost GPU, its
open files block an unbind and a module unload, and it cannot be reloaded after a driver upgrade.
So it runs in workers: processes that each see one GPU, and last only while that GPU is needed.

`client`, `connection` and `launcher` run in the daemon. The other modules run in the workers and
their parent, and import little, since every worker pays for that in memory.
"""
