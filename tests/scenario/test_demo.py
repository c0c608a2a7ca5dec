"""The demo, as a newcomer runs it."""

import subprocess
import sys


def test_the_demo_shows_what_each_claim_gets():
    demo = subprocess.run(
        [sys.executable, "-m", "plugin", "demo"], capture_output=True, text=True, timeout=120
    )
    assert (demo.returncode, demo.stderr) == (0, "")
    text = " ".join(demo.stdout.split())
    for shown in (
        "gpu-vfio-7 vfio",
        "/dev/nvidia2 ",
        "/dev/vfio/27",
        "0000:9a:00.0 on vfio-pci after 3 writes to sysfs; listed as gpu-5",
        "0000:9a:00.0 on nvidia after 6 writes",
        "0000:ca:00.0 on vfio-pci after 0 writes",
        "25 MIG placements on gpu-0",
        "0000:1a:00.0 MIG 1g.10gb and 3g.40gb",
        "CUDA_MPS_PIPE_DIRECTORY=/tmp/nvidia-mps",
        "0000:61:00.0 MIG off; compute mode exclusive",
        "tainted gpu-4 gpu.nvidia.com/xid=109:NoSchedule",
        "default/linux-vm prepared linux-vm-pod gpu-5",
        "gpu-4 is not on offer: it logged XID 109",
        "resets gpu-4 tainted nothing",
        "CDI specs left 0 0000:1a:00.0 MIG off",
        "0000:61:00.0 MIG off; compute mode default",
    ):
        assert shown in text
