"""nvidia-cdi-hook, and the DRM nodes whose links it makes."""

import json

import pytest
from msgspec.structs import replace

from plugin.sim.boards import H100
from plugin.sim.node import h100s
from tests.support.dividing import wait_for_event

HOOK = "/usr/bin/nvidia-cdi-hook"


def add_drm_nodes(node, address):
    for name in ("card1", "renderD128"):
        (node.kernel.device(address) / "drm" / name).mkdir(parents=True)
        node.put(f"/dev/dri/{name}", "")


def drm(container):
    """Its DRM nodes, and the links to them that a hook is asked for."""
    words = (word for hook in container.hooks for word in hook["args"])
    return {name for name in (*container.nodes, *words) if "/dev/dri/" in name}


def test_a_node_with_no_hook_says_so_until_it_has_one(running):
    node, sandbox = running

    def warnings():
        findings = json.loads(sandbox.run("doctor", "-o", "json").stdout)["findings"]
        return [finding["status"] for finding in findings if finding["check"] == "CDI hook"]

    assert "older libcuda" in wait_for_event(sandbox, "HookMissing")
    sandbox.wait_for(lambda: "HookMissing" in sandbox.condition()["message"], "the condition")
    assert warnings() == ["warn"]
    node.put(HOOK, "")
    sandbox.wait_for(lambda: "HookMissing" not in sandbox.condition()["message"], "its end")


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_whole_gpu_gets_its_drm_nodes_and_through_a_hook_their_links(build, has_hook):
    node, sandbox = build(h100s(2))
    add_drm_nodes(node, address := node.addresses[1])
    expected = {"/dev/dri/card1", "/dev/dri/renderD128"}
    if has_hook:
        node.put(HOOK, "")
        expected |= {
            f"../card1::/dev/dri/by-path/pci-{address}-card",
            f"../renderD128::/dev/dri/by-path/pci-{address}-render",
        }
    sandbox.start()
    assert drm(sandbox.prepare(sandbox.allocate("graphics", "gpu-1"))) == expected
    assert drm(sandbox.prepare(sandbox.allocate("compute", "gpu-0"))) == set()


def test_a_mig_device_gets_them_only_with_a_graphics_profile(build):
    [gpu] = h100s(1)
    plain, media, *others = H100.profiles
    gpu.board = replace(H100, profiles=(plain, replace(media, name="1g.10gb+gfx"), *others))
    node, sandbox = build([gpu])
    add_drm_nodes(node, gpu.address)
    (mig := node.mig(gpu.address)).set_mode(True)
    mig.create("1g.10gb", 0)
    mig.create("1g.10gb+gfx", 1)
    sandbox.start()
    assert drm(sandbox.prepare(sandbox.allocate("compute", "gpu-0-mig-1g10gb-19-0"))) == set()
    graphics = sandbox.prepare(sandbox.allocate("graphics", "gpu-0-mig-1g10gb-gfx-20-1"))
    assert drm(graphics) == {"/dev/dri/card1", "/dev/dri/renderD128"}
