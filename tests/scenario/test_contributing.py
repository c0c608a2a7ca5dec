"""The step in CONTRIBUTING.md works when it is added just as that page says."""

import re
import shutil
import signal
import textwrap
from pathlib import Path

from plugin.sim.node import h100s
from plugin.sim.sandbox import Sandbox

ROOT = Path(__file__).parents[2]


def test_a_step_is_one_new_module_and_its_entry_in_the_list(build, tmp_path):
    steps = shutil.copytree(ROOT / "plugin", tmp_path / "plugin") / "claims/steps"
    [example] = re.findall(r"```python\n(.*?) *```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)
    (steps / "beacon.py").write_text(textwrap.dedent(example))
    with open(steps / "__init__.py", "a") as wiring:
        wiring.write("from plugin.claims.steps import beacon\nSTEPS += (beacon.BeaconStep,)\n")
    _, sandbox = build(h100s(2), sandbox_type=Sandbox)
    sandbox.environment["PYTHONPATH"] += f":{tmp_path}"
    sandbox.start()

    sandbox.prepare(claim := sandbox.allocate("job", "gpu-0", "gpu-1"))
    assert [path.read_text() for path in sandbox.data_dir.glob("beacon-*")] == ["default/job"] * 2
    assert sandbox.run("claims", "-o", "json").stdout.count(": delete ") == 2
    sandbox.stop(signal.SIGKILL)
    sandbox.start()
    sandbox.unprepare(claim)
    assert list(sandbox.data_dir.glob("beacon-*")) == []
