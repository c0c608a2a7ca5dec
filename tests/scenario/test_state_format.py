"""Every release must take over the files of format version 1. Never write the fixture again.

A daemon left them with a claim of every kind prepared, an XID on one GPU and a pending undo on
another.
"""

import json
import re
import shutil
from pathlib import Path

from plugin.model.claim_ref import ClaimRef
from tests.support.health import alter, wait_for_xids
from tests.support.kinds import Scene
from tests.support.records import write_record

FIXTURE = Path(__file__).parents[1] / "fixtures/state-v1"
KINDS = (
    *("whole", "admin", "on-demand", "static-mig", "dynamic-mig"),
    *("time-sliced", "shared", "mps", "prebound"),
)


def set_up_hardware(scene):
    node, address = scene.node, scene.address
    alter(node, address("on-demand"), persistence="off")
    node.rebind(address("on-demand"), "vfio-pci")
    mig = node.mig(address("dynamic-mig"))
    mig.set_mode(True)
    mig.create("3g.40gb", 4)
    mig.create("1g.10gb", 0)
    alter(node, address("time-sliced"), time_slice=3)
    alter(node, address("shared"), time_slice=3)
    alter(node, address("mps"), compute_mode=3)


def install_fixture(scene):
    """A binding's serial is an inode number, which no other node can be given."""
    data_dir = scene.sandbox.data_dir
    shutil.copytree(FIXTURE, data_dir)
    [boot] = (FIXTURE / "claims").iterdir()
    scene.node.put("proc/sys/kernel/random/boot_id", f"{boot.name}\n")
    for path in data_dir.glob("gpus/*.json"):
        serial = (scene.node.kernel.sys / f"bus/pci/devices/{path.stem}/driver").lstat().st_ino
        body = path.read_bytes().partition(b'"record":')[2][:-1]
        if b'"serial"' in body:
            body = re.sub(rb'"serial":\d+', b'"serial":%d' % serial, body)
            write_record(path, body)
    return [
        ClaimRef(**json.loads(p.read_bytes())["record"]["claim"]["ref"]) for p in boot.iterdir()
    ]


def test_case_10_version_1_opens_whole_and_every_claim_in_it_can_be_unprepared(build):
    scene = Scene(build, *KINDS)
    sandbox, idle = scene.sandbox, scene.state()
    set_up_hardware(scene)
    claims = install_fixture(scene)
    scene.start()

    assert list(sandbox.data_dir.rglob("*.damaged")) == []
    wait_for_xids(sandbox, {"gpu-0": 48})
    assert len(claims) == 10
    for claim in claims:  # The API server has none of them.
        assert sandbox.prepare(claim).nodes
    for claim in claims:
        sandbox.unprepare(claim)
    scene.wait_for_state(idle)
