import os
import pty

import pytest

from plugin.host.kernel_log import Complaint, KernelLog, ModuleLoaded, Xid, parse_record

GPU = "0000:3b:00.0"
CHANGE = "GPU recovery action changed from 0x1 (GPU Reset Required) to"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Xid (0000:3b:00): 14, Channel 00000001", (GPU, 14)),
        ("Xid (PCI:0000:3b:00): 31, pid=7, name=python3, channel 0x00000002", (GPU, 31)),
        ("Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen", (GPU, 79)),
        ("Xid (PCI:0000:3b:00 GPU-I:05): 94, pid=7, name=a, Contained", (GPU, 94)),
        ("Xid (PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 95, Uncontained", (GPU, 95)),
        ("Xid (PCI:0018:01:00): 149, NETIR_INT  Fatal   XC0 i0 Link -1", ("0018:01:00.0", 149)),
        (f"Xid (PCI:0000:3b:00): 154, {CHANGE} 0x4 (Drain and Reset)", (GPU, 154, 4)),
        (f"Xid (PCI:0000:3b:00): 154, {CHANGE} 0x0 (None)", (GPU, 154)),
        ("Xid (PCI:0000:3b:00): 13, pid=7, name=x): 79, Graphics Exception", (GPU, 13)),
        ("GPU 0000:3b:00.0: GPU has fallen off the bus.", (GPU, 79)),
        ("GPU at 0000:3b:00.0 has fallen off the bus.", (GPU, 79)),
        (
            r"The NVIDIA GPU 0000:3b:00.0\x0aNVRM: (PCI ID: 10de:2330) installed in this system "
            r"has\x0aNVRM: fallen off the bus and is not responding to commands.",
            (GPU, 79),
        ),
        ("GPU at PCI:0000:3b:00: GPU-5d0c0a3e-1f7b-4c55-9a61-0e8d2b7c4f10", None),
        ("Xid (PCI:3b): 79, cut short", None),
    ],
)
def test_what_drivers_log(message, expected):
    record = f"4,812,5140900,-,caller=T7;NVRM: {message}".encode()
    assert parse_record(record) == (expected and Xid(812, *expected))


@pytest.mark.parametrize(
    "message",
    [
        "GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:2015)",
        "GPU 0000:3b:00.0: rm_init_adapter failed, device minor number 1",
        "GPU 0000:3b:00.0: GPU does not have the necessary power cables connected.",
        "Device start failed for 0000:3b:00.0 (ret=-5)",
    ],
)
def test_other_errors_about_a_gpu_are_complaints(message):
    assert parse_record(f"4,7,0,-;NVRM: {message}".encode()) == Complaint(7, GPU, message)


@pytest.mark.parametrize(
    "record",
    [
        b"12,1,0,-;NVRM: Xid (PCI:0000:3b:00): 79, written by a program",
        b"6,1,0,-;a;NVRM: Xid (PCI:0000:3b:00): 79[7]: segfault at 0",
        b"3,1,0,-;nvidia-nvswitch0: SXid (PCI:0000:3b:00.0): 12028, Fatal",
        b" DEVICE=+pci:0000:3b:00.0",
        b"\xff",
    ],
)
def test_other_records_are_passed_over(record):
    assert parse_record(record) is None


def test_reading_goes_on_past_lost_records_and_stops_where_it_would_block(tmp_path, monkeypatch):
    (path := tmp_path / "kmsg").touch()
    reads = [
        b"4,1,0,-;NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  570.158.01\n",
        BrokenPipeError(),
        b"4,9,0,-;NVRM: Xid (PCI:0000:3b:00): 48, DBE\n SUBSYSTEM=pci\n",
        BlockingIOError(),
    ]

    def read(*_):
        if isinstance(answer := reads.pop(0), OSError):
            raise answer
        return answer

    log = KernelLog(str(path))
    with monkeypatch.context() as patch:
        patch.setattr("plugin.host.kernel_log.os", type("os", (), {"read": read}))
        assert list(log.unread()) == [ModuleLoaded(1), Xid(9, GPU, 48)]


def test_a_console_in_the_logs_place_is_not_read():
    ends = pty.openpty()
    with pytest.raises(OSError, match="terminal"):
        KernelLog(os.ttyname(ends[1]))
    for end in ends:
        os.close(end)
