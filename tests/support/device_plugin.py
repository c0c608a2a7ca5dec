"""Runs `nvidia-device-plugin` in a sandbox, and plays its rival."""

import sys
import threading

from plugin.deviceplugin.service import OPTIONS, SERVICE
from plugin.kubelet.server import SocketServer, Stub, dial, handler
from plugin.sim.container import create_container
from protos import deviceplugin_pb2 as pb
from tests.support.probes import Probes

GPU = "nvidia.com/gpu"
VFIO = "nvidia.com/GH100_H100_SXM5_80GB"
RIVALS_OFFER = {GPU: ["rival"]}
_MAIN = "import sys, plugin.cli.main as main; sys.exit(main.nvidia_device_plugin())"


def launch(sandbox, *flags, **environment):
    """Start it with no API server and no node name, and return its probes."""
    sandbox.command = (sys.executable, "-P", "-c", _MAIN)
    for name in ("KUBECONFIG", "NODE_NAME"):
        sandbox.environment.pop(name, None)
    sandbox.environment |= environment
    if not sandbox.device_manager.server.is_reachable:
        sandbox.device_manager.start()
    probes = Probes()
    sandbox.process = sandbox.launch(probes.flags[0], *flags)
    return probes


def uuids(node):
    return [gpu.uuid for gpu in node.hardware.read().gpus.values()]


def wait_for_offer(sandbox, offer):
    """Until the kubelet has exactly these healthy ids, by resource."""
    sandbox.wait_for(lambda: sandbox.device_manager.healthy() == offer, f"the offer {offer}")


def wait_for_readyz(sandbox, probes, status, words=""):
    def reached():
        code, body = probes.get("/readyz")
        return code == status and words in body

    sandbox.wait_for(reached, f"/readyz to say {status} {words}")


def container(sandbox, edits):
    return create_container(sandbox.cdi_dir, [device.name for device in edits.cdi_devices])


def gpu_nodes(paths):
    return {path for path in paths if path.removeprefix("/dev/nvidia").isdigit()}


class Rival:
    """Another plugin for nvidia.com/gpu. Like NVIDIA's, it deletes any socket in its way."""

    def __init__(self, manager, socket):
        self.server = SocketServer(manager.folder / "new.sock", [handler(SERVICE, self)], threads=4)
        self._manager, self._socket = manager, socket

    def __enter__(self):
        self.server.start()
        self.server.path = self.server.path.replace(self._manager.folder / self._socket)
        request = pb.RegisterRequest(version="v1beta1", endpoint=self._socket, resource_name=GPU)
        with dial(self._manager.server.path) as channel:
            Stub(channel, pb.DESCRIPTOR.services_by_name["Registration"]).Register(request, 30)
        return self

    def __exit__(self, *_):
        self.server.stop(0)

    def GetDevicePluginOptions(self, _request, _context):
        return OPTIONS

    def ListAndWatch(self, _request, context):
        ended = threading.Event()
        if context.add_callback(ended.set):
            yield pb.ListAndWatchResponse(devices=[pb.Device(id="rival", health="Healthy")])
            ended.wait()
