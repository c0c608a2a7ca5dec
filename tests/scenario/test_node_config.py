"""The node configuration file, as it changes under a running daemon."""

import pytest

from plugin.model.errors import PluginError

ALL = ("gpu-0", "gpu-1", "gpu-vfio-2")


def excluding(*selectors):
    return f"gpus: [{', '.join(f'{{select: {s!r}, exclude: true}}' for s in selectors)}]"


def test_a_gpu_excluded_by_address_is_never_opened_or_handed_out(build):
    node, sandbox = build()
    config = node.put("/etc/roles.yaml", excluding(node.addresses[0], "0000:99:00.0"))
    sandbox.start(f"--node-config={config}")

    sandbox.wait_for_devices("gpu-1", "gpu-vfio-2")
    assert f"open {node.addresses[0]}" not in node.hardware.logged("nvml")
    with pytest.raises(PluginError, match="no device 'gpu-0'"):
        sandbox.prepare(sandbox.allocate("job", "gpu-0"))
    sandbox.wait_for(lambda: "'0000:99:00.0' matches no GPU" in sandbox.log, "the report")


def test_the_file_is_watched(build):
    node, sandbox = build()
    uuid = node.hardware.read().gpus[node.addresses[1]].uuid
    config = node.put("/etc/roles.yaml", excluding(uuid))
    sandbox.start(f"--node-config={config}", "--rescan-interval=3600")
    sandbox.wait_for_devices("gpu-0", "gpu-vfio-2")

    node.put("/etc/roles.yaml", excluding("*sxm5*"))
    sandbox.wait_for_devices()
    node.put("/etc/roles.yaml", excluding())
    sandbox.wait_for_devices(*ALL)


@pytest.mark.parametrize("content", ["gpus: [{selct: x}]", "", None])
def test_a_bad_or_missing_file_keeps_the_last_good_roles_even_over_a_restart(build, content):
    node, sandbox = build()
    config = node.put("/etc/roles.yaml", excluding(node.addresses[0]))
    sandbox.start(f"--node-config={config}")
    sandbox.wait_for_devices("gpu-1", "gpu-vfio-2")

    config.unlink() if content is None else node.put("/etc/roles.yaml", content)
    sandbox.wait_for(lambda: str(config) in sandbox.log, "the report")
    assert sandbox.devices().keys() == {"gpu-1", "gpu-vfio-2"}

    sandbox.stop()
    sandbox.api.objects.delete("resourceslices", sandbox.slices()[0]["metadata"]["name"])
    sandbox.start(f"--node-config={config}")
    sandbox.wait_for_devices("gpu-1", "gpu-vfio-2")


def test_nothing_is_offered_until_there_has_been_a_good_file(build):
    node, sandbox = build()
    sandbox.start(f"--node-config={node.root}/etc/roles.yaml")
    with pytest.raises(PluginError, match="configuration"):
        sandbox.prepare(sandbox.allocate("vm", "gpu-vfio-2"), timeout=3)
    assert sandbox.devices() == {}

    node.put("/etc/roles.yaml", excluding())
    sandbox.wait_for_devices(*ALL)


def test_a_gpu_in_use_keeps_its_role_until_it_is_free(build):
    node, sandbox = build()
    sandbox.start(f"--node-config={node.put('/etc/roles.yaml', excluding())}")
    claim = sandbox.allocate("job", "gpu-0")
    sandbox.prepare(claim)

    node.put("/etc/roles.yaml", excluding("*"))
    sandbox.wait_for_devices("gpu-0")
    assert "/dev/nvidia0" in sandbox.prepare(claim).nodes
    sandbox.unprepare(claim)
    sandbox.wait_for_devices()


def test_an_allow_list_can_name_what_only_nvml_knows(build):
    node, sandbox = build()
    rules = "gpus: [{select: '*', exclude: true}, {select: 'NVIDIA H100*', exclude: false}]"
    sandbox.start(f"--node-config={node.put('/etc/roles.yaml', rules)}")
    sandbox.wait_for_devices("gpu-0", "gpu-1")
