"""The machine: sysfs, NVML, the driver's files and our own state on disk."""
