"""The daemon, with the real NVML, agrees with the real nvidia-smi."""

from tests.support.nvml_contract import NvmlContract


class TestRealGpus(NvmlContract):
    pass
