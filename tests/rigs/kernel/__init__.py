"""A virtual machine with a real kernel, an IOMMU and stand-in GPUs. See README.md."""
