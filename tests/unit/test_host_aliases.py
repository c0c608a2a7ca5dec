"""Methods and attributes of the host's classes still answer to their released names."""

from plugin.host.mps import MpsFolder
from plugin.host.nvml.client import Nvml


def test_an_mps_folder(tmp_path):
    folder = MpsFolder(tmp_path)
    assert folder.order == folder.spec == tmp_path / "order.json"
    assert MpsFolder.has_keeper is MpsFolder.has_supervisor


def test_the_nvml_client():
    assert Nvml.let_go is Nvml.close_gpu
