"""A simulated GPU node, API server and kubelet, for the demo and the fast tests.

The daemon runs on it unchanged. The simulator sits beneath sysfs and `pynvml`, and keeps its state
on disk so that, like hardware, it outlives a killed daemon.
"""
