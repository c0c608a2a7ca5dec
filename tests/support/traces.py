"""What the daemon has left on a node."""


def leftovers(sandbox):
    """Every file that belongs to a claim."""
    folders = (
        sandbox.cdi_dir,
        sandbox.data_dir / "claims",
        sandbox.data_dir / "dra-device-metadata",
    )
    return sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())


def cdi_ids(sandbox, claim):
    """Prepare a claim, and return the ids that its containers will be created with."""
    answer = sandbox.kubelet.prepare(claim)[claim.uid]
    assert not answer.error
    return [cdi_id for device in answer.devices for cdi_id in device.cdi_device_ids]
