"""NVIDIA's real user-space driver, on a stand-in for the kernel module. See README.md."""
