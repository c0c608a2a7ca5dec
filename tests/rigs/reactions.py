"""Times how soon a daemon with default settings follows a change on a simulated node."""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from plugin.sim.driver import install_files
from plugin.sim.node import SimNode, h100s
from plugin.sim.sandbox import Sandbox
from tests.support.device_plugin import GPU
from tests.support.health import taints

RESET_XID = 109
REST_SECONDS = 1.1


class Reactions:
    """Each change is timed until the simulated API server or kubelet has what follows from it."""

    def __init__(self, node: SimNode, sandbox: Sandbox, rounds: int) -> None:
        self.node, self.sandbox, self.rounds = node, sandbox, rounds
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.on_dra, self.on_plugin = node.addresses[:rounds], node.addresses[rounds:]

    def run(self) -> None:
        self.sandbox.device_manager.start()
        self.sandbox.start(f"--node-config={self.give_roles()}")
        self.sandbox.wait_for(self.is_whole, "the offer")
        for change in (self.slices, self.kubelet, self.roles, self.driver, self.faults):
            for number in range(self.rounds):
                change(number)

    def time(self, name: str, change: Callable[[], object], followed: Callable[[], object]) -> None:
        time.sleep(REST_SECONDS)
        began = time.monotonic()
        change()
        self.sandbox.wait_for(followed, name)
        self.seconds[name].append(time.monotonic() - began)

    def give_roles(self, *more: dict) -> Path:
        rules = [{"select": self.on_plugin, "api": "device-plugin"}, *more]
        return self.node.put("/roles.json", json.dumps({"gpus": rules}))

    def healthy(self) -> int:
        return len(self.sandbox.device_manager.healthy().get(GPU, ()))

    def is_whole(self) -> bool:
        return len(self.sandbox.devices()) == self.healthy() == self.rounds

    def slices(self, _number: int) -> None:
        objects, name = self.sandbox.api.objects, self.sandbox.slices()[0]["metadata"]["name"]

        def edit() -> None:
            objects.change("resourceslices", name, lambda item: item["spec"]["devices"].pop())

        self.time("slice deleted", lambda: objects.delete("resourceslices", name), self.is_whole)
        self.time("slice edited", edit, self.is_whole)

    def kubelet(self, _number: int) -> None:
        self.time("kubelet restarted", self.sandbox.device_manager.start, self.is_whole)

    def roles(self, number: int) -> None:
        rule = {"select": self.on_dra[number], "exclude": True}
        self.time("GPU excluded", lambda: self.give_roles(rule), lambda: not self.is_whole())
        self.time("GPU included", self.give_roles, self.is_whole)

    def driver(self, number: int) -> None:
        node, sandbox, version = self.node, self.sandbox, f"580.{number + 1}.10"

        def is_published() -> bool:
            versions = [device["driverVersion"] for device in sandbox.devices().values()]
            return versions == [version] * self.rounds and sandbox.condition()["status"] == "True"

        def is_reported() -> bool:
            return sandbox.condition().get("reason") == "DriverMissing"

        self.time("driver removed", lambda: shutil.rmtree(node.driver_root), is_reported)
        node.remove_driver()
        node.load_driver(version)
        self.time(
            "driver installed", lambda: install_files(node.driver_root, version), is_published
        )
        sandbox.wait_for(self.is_whole, "the offer")

    def faults(self, number: int) -> None:
        self.time(
            "XID to taint",
            lambda: self.node.kernel.log_xid(self.on_dra[number], RESET_XID),
            lambda: len(taints(self.sandbox)) > number,
        )
        self.time(
            "XID to Unhealthy",
            lambda: self.node.kernel.log_xid(self.on_plugin[number], RESET_XID),
            lambda: self.healthy() < self.rounds - number,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="and GPUs on each of the two APIs")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        node = SimNode.build(Path(root), h100s(2 * rounds))
        with closing(Sandbox(Path(root), node.environment)) as sandbox:
            (reactions := Reactions(node, sandbox, rounds)).run()
    print(f"{'seconds':20}median  longest")
    for name, seconds in reactions.seconds.items():
        print(f"{name:20}{statistics.median(seconds):6.2f}{max(seconds):9.2f}")


if __name__ == "__main__":
    main()
