"""Plain values and the rules about them. Nothing here does I/O."""

DRIVER_NAME = "gpu.nvidia.com"
