"""The workers' parent, as the daemon starts it in production."""

import os
import signal
from pathlib import Path

from plugin.sim.node import h100s
from plugin.sim.sandbox import Sandbox
from tests.support.health import is_open, nvml_calls
from tests.support.waiting import wait_for


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def test_a_parent_that_cannot_start_makes_the_node_not_ready_and_says_why(build):
    node, sandbox = build(h100s(1), sandbox_type=Sandbox)
    broken = node.put("sim/site/pynvml.py", "raise ImportError('pynvml is damaged')")
    node.put("sim/site/plugin_site.py", (site := broken.with_name("sitecustomize.py")).read_text())
    site.unlink()
    sandbox.start()
    condition = sandbox.wait_for_condition("NvmlUnavailable")
    assert condition["status"] == "False" and "pynvml is damaged" in condition["message"]

    broken.with_name("plugin_site.py").rename(site)
    broken.unlink()
    sandbox.wait_for_devices("gpu-0")
    sandbox.wait_for_condition("Ready")


def test_workers_come_from_one_parent_which_is_replaced_and_ends_with_the_daemon(build):
    node, sandbox = build(h100s(2), sandbox_type=Sandbox)
    sandbox.start()
    sandbox.prepare(sandbox.allocate("job", "gpu-0", "gpu-1"))

    def wait_for_watchers(nth):
        counts = (lambda a=a: nvml_calls(node, "watch", a) >= nth for a in node.addresses)
        for reached in counts:
            sandbox.wait_for(reached, "a watcher")
        [parent] = children(sandbox.process.pid)
        sandbox.wait_for(lambda: len(children(parent)) == 2, "a worker for each GPU")
        return parent

    os.kill(first := wait_for_watchers(1), signal.SIGKILL)
    assert wait_for_watchers(2) != first
    sandbox.stop(signal.SIGKILL)
    wait_for(lambda: not any(is_open(node, a) for a in node.addresses), "the GPUs to be closed")
