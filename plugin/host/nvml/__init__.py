"""NVML, kept out of the daemon's process.

NVML can hang on a lost GPU, holds device files open, which blocks an unbind and a module unload,
and cannot be reloaded after a driver upgrade. So each call runs in a process of its own, which
loads the library, opens one GPU, answers and exits.
"""
