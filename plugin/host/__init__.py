"""Reads and changes the host: sysfs, /proc, NVML, the driver's files and its programs."""
