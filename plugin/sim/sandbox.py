"""Runs the real daemon in a process of its own, between a simulated API server and kubelet."""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from plugin.model import DRIVER_NAME
from plugin.model.claim_ref import ClaimRef
from plugin.model.errors import PluginError
from plugin.model.opaque import API_VERSION
from plugin.sim.apiserver import ApiServer
from plugin.sim.container import Container, create_container
from plugin.sim.device_manager import DeviceManager
from plugin.sim.kubelet import Kubelet
from plugin.sim.objects import Json

NODE_NAME = "sim-node"

T = TypeVar("T")


def opaque(kind: str, *requests: str, source: str = "FromClaim", **fields: object) -> Json:
    """An entry of configuration, as the scheduler copies it into an allocation."""
    parameters = {"apiVersion": API_VERSION, "kind": kind, **fields}
    body = {"driver": DRIVER_NAME, "parameters": parameters}
    return {"source": source, "requests": requests, "opaque": body}


class Sandbox:
    """Starts and stops the daemon, plays scheduler and kubelet, and reads what it publishes."""

    command: Sequence[str] = (sys.executable, "-P", "-m", "plugin", "serve")
    patience = 60.0
    pause = 0.02

    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        """`environment` says which node the daemon is on. `folder` takes all that it writes."""
        self.cdi_dir = folder / "cdi"
        self.data_dir = folder / "plugins" / DRIVER_NAME
        self.registry_dir = folder / "registry"
        self.kubeconfig = folder / "kubeconfig"
        self.log_file = folder / "daemon.log"
        self.api = ApiServer()
        self.api.objects.create("nodes", {"metadata": {"name": NODE_NAME}})
        self.api.write_kubeconfig(self.kubeconfig)
        self.kubelet = Kubelet(self.registry_dir)
        self.device_manager = DeviceManager(folder)
        """Not started: only a test of the device-plugin API needs it."""
        self.process: subprocess.Popen[bytes] | None = None
        self.environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "NODE_NAME": NODE_NAME,
            "KUBECONFIG": str(self.kubeconfig),
            "CDI_ROOT": str(self.cdi_dir),
            "KUBELET_REGISTRAR_DIRECTORY_PATH": str(self.registry_dir),
            "KUBELET_PLUGINS_DIRECTORY_PATH": str(self.data_dir.parent),
            "KUBELET_SOCKET": str(self.device_manager.server.path),
            "POD_RESOURCES_SOCKET": str(self.device_manager.pod_resources.path),
            **environment,
        }

    def launch(self, *flags: str) -> subprocess.Popen[bytes]:
        with self.log_file.open("ab") as log:
            return subprocess.Popen(
                [*self.command, *flags], env=self.environment, stdin=subprocess.DEVNULL, stderr=log
            )

    def run(self, *argv: str) -> subprocess.CompletedProcess[str]:
        """Run another command of `gpu-dra` beside the daemon, as `kubectl exec` would."""
        command = [sys.executable, "-P", "-m", "plugin", *argv]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def start(self, *flags: str) -> None:
        self.process = self.launch(*flags)
        self.wait_for(self.kubelet.register, "registration")

    def stop(self, signal_number: int = signal.SIGTERM) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        process.send_signal(signal_number)
        try:
            return process.wait(self.patience)
        finally:
            process.send_signal(signal.SIGKILL)

    def close(self) -> None:
        self.stop(signal.SIGKILL)
        for spec in self.data_dir.glob("mps/*/order.json"):
            spec.unlink()  # MPS daemons outlive the plugin, and end when this goes.
        self.api.stop()
        self.device_manager.stop()

    def wait_for(self, check: Callable[[], T | None], what: str) -> T:
        """The first true result of `check`. Gives up at once if the daemon exits."""
        deadline = time.monotonic() + self.patience
        while not (result := check()):
            if time.monotonic() > deadline or (self.process and self.process.poll() is not None):
                raise PluginError(f"gave up waiting for {what}. The daemon's log:\n{self.log}")
            time.sleep(self.pause)
        return result

    @property
    def log(self) -> str:
        return self.log_file.read_text()

    def slices(self) -> list[Json]:
        return list(self.api.objects.listing("resourceslices")["items"])

    def devices(self) -> dict[str, Json]:
        """The published devices by name, each with its attributes as plain values."""
        listed = (device for item in self.slices() for device in item["spec"].get("devices", []))
        return {
            device["name"]: {
                name: next(iter(value.values()))
                for name, value in device.get("basic", device)["attributes"].items()
            }
            for device in listed
        }

    def wait_for_devices(self, *names: str) -> None:
        self.wait_for(lambda: self.devices().keys() == set(names), f"exactly the devices {names}")

    def condition(self) -> Json:
        """GPUPluginReady as the API server has it; empty before it is first written."""
        conditions = self.api.objects.get("nodes", NODE_NAME).get("status", {}).get("conditions")
        return dict(conditions[0]) if conditions else {}

    def wait_for_condition(self, reason: str) -> Json:
        def reached() -> Json | None:
            return condition if (condition := self.condition()).get("reason") == reason else None

        return self.wait_for(reached, f"the Node's condition to say {reason}")

    def events(self, reason: str) -> list[str]:
        """The messages of the Events with this reason."""
        events = self.api.objects.listing("events/default")["items"]
        return [event["message"] for event in events if event["reason"] == reason]

    def allocate(
        self,
        name: str,
        *devices: str,
        requests: Sequence[str] = (),
        config: Sequence[Json] = (),
        admin: bool = False,
        shared: bool = False,
        device_class: str = DRIVER_NAME,
    ) -> ClaimRef:
        """Play the scheduler. `requests` names each device's request, which is `gpu` otherwise."""
        common = {"driver": DRIVER_NAME, "pool": NODE_NAME, "adminAccess": admin}
        if shared:
            common["shareID"] = str(uuid.uuid4())
        results = [
            {"request": request, "device": device, **common}
            for request, device in zip(requests or ["gpu"] * len(devices), devices, strict=True)
        ]
        claim = {
            "metadata": {"name": name, "namespace": "default"},
            "spec": {
                "devices": {
                    "requests": [
                        {"name": request, "exactly": {"deviceClassName": device_class}}
                        for request in dict.fromkeys(requests or ["gpu"])
                    ]
                }
            },
            "status": {
                "allocation": {"devices": {"results": results, "config": list(config)}},
                "reservedFor": [
                    {"resource": "pods", "name": f"{name}-pod", "uid": str(uuid.uuid4())}
                ],
            },
        }
        stored = self.api.objects.create("resourceclaims/default", claim)
        return ClaimRef("default", name, stored["metadata"]["uid"])

    def prepare(
        self, claim: ClaimRef, request: str | None = None, timeout: float = 45
    ) -> Container:
        """Prepare the claim, and return what a container gets from it, or from one request."""
        answer = self.kubelet.prepare(claim, timeout=timeout)[claim.uid]
        if answer.error:
            raise PluginError(answer.error)
        devices = [d for d in answer.devices if request is None or request in d.request_names]
        return create_container(self.cdi_dir, (i for d in devices for i in d.cdi_device_ids))

    def unprepare(self, claim: ClaimRef, timeout: float = 45) -> None:
        if error := self.kubelet.unprepare(claim, timeout=timeout)[claim.uid].error:
            raise PluginError(error)
