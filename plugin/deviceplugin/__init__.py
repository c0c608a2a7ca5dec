"""The kubelet's device-plugin API: GPUs as extended resources such as `nvidia.com/gpu`."""
