"""What the commands print fits 100 columns, whatever the node has."""

import pytest

from plugin.cli import claims, devices, node
from plugin.model.report import ClaimReport, DeviceReport, InstanceReport, MigReport, role_fields
from plugin.model.roles import Role
from tests.support.reports import gpu_report, node_report


@pytest.fixture
def show(monkeypatch, capsys):
    def show(command, report, *argv):
        monkeypatch.setattr(node, "node_report", lambda _settings: report)
        monkeypatch.setattr(node.logging, "disable", lambda: None)
        assert command.run("gpu-dra", list(argv)) == 0
        lines = capsys.readouterr().out.splitlines()
        print(*lines, sep="\n")
        assert max(map(len, lines)) <= 100
        return lines

    return show


def test_the_topology_of_sixteen_gpus_has_a_line_for_each(show):
    addresses = [gpu_report(n).address for n in range(16)]
    gpus = [
        gpu_report(n, name=None, links={other: "NV18" for other in addresses if other != own})
        for n, own in enumerate(addresses)
    ]
    header, *rows = show(devices, node_report(gpus=gpus), "--topology")[:17]
    assert header.split()[2:] == [str(n) for n in range(16)]
    assert rows[15].split() == ["15", addresses[15], *["NV18"] * 15, "X"]


def test_long_names_fold_and_leave_what_identifies_a_gpu_whole(show):
    instances = [InstanceReport("1g.10gb+me", n, 1, None, False) for n in range(7)]
    gpus = [
        gpu_report(
            0,
            Role(mig="dynamic", shares="unlimited", passthrough="never"),
            mig=MigReport(True, False, instances),
            holders=[f"claim {'n' * 63}/{'c' * 253}"],
            next_role=role_fields(Role(exclude=True)),
        ),
        gpu_report(
            1,
            name="gpu-vfio-15",
            driver="nvgrace_gpu_vfio_pci",
            health="unhealthy",
            why_not="[bold]\x1b[2J " + "word " * 60,
        ),
    ]
    text = "\n".join(show(devices, node_report(gpus=gpus)))
    for whole in ("0000:01:00.0", "gpu-vfio-15  0000:02:00.0", "unhealthy", "7x1g.10gb+me"):
        assert whole in text
    assert r"is not on offer: [bold]\x1b[2J word" in text
    assert "takes the role excluded once it is free" in text
    assert "turns MIG mode off at its next reset" in text


def test_claims_with_long_names(show):
    device = DeviceReport("gpu-0-mig-1g10gb-me-20-0", "mig", "0000:01:00.0", "gpu", "mps")
    claim = ClaimReport("n" * 63, "c" * 253, "u", "preparing", ["p" * 253], [device], ["z " * 90])
    text = "\n".join(show(claims, node_report(claims=[claim])))
    assert (text.count("c") >= 253) and " preparing " in text and "(mps)" in text


def test_an_empty_node_says_so(show):
    assert show(devices, node_report(gpus=[])) == ["No NVIDIA GPU is on the PCI bus."]
    assert show(claims, node_report())[-1] == "No claim is prepared."
