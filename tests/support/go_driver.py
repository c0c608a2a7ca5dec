"""Leaves on a node what the Go driver would: its checkpoint, and a CDI spec for each claim."""

import json
import uuid
from dataclasses import dataclass, field

import yaml

KIND = "k8s.gpu.nvidia.com/claim"


def gpu(name, gpu_uuid):
    return name, "gpu", {"info": {"uuid": gpu_uuid}}


def mig(name, parent_uuid, gi):
    concrete = {"parentMinor": 0, "giId": gi, "ciId": 0, "migUUID": "", "parentUUID": parent_uuid}
    return name, "mig", {"concrete": concrete}


def mig_before_25_12(name, mig_uuid):
    return name, "mig", {"info": {"uuid": mig_uuid}}


def vfio(name, address):
    info = {"uuid": str(uuid.uuid5(uuid.NAMESPACE_DNS, address)), "pciBusID": address}
    return name, "vfio", {"info": info}


@dataclass
class GoClaim:
    """`devices` come from the functions above, and make up one group."""

    uid: str
    status: dict
    devices: list
    mps: str | None = None
    completed: bool = True
    other_ids: list = field(default_factory=list)

    @property
    def cdi_ids(self):
        return [f"{KIND}={self.uid}-{name}" for name, *_ in self.devices]

    def entry(self):
        devices = []
        for (name, kind, details), cdi_id in zip(self.devices, self.cdi_ids, strict=True):
            ids = [*self.other_ids, cdi_id]
            device = {"Requests": ["gpu"], "PoolName": "", "DeviceName": name, "CDIDeviceIDs": ids}
            devices.append({"gpu": None, "mig": None, kind: details | {"device": device}})
        state = {"mpsControlDaemonID": self.mps} if self.mps else {}
        groups = {"preparedDevices": [{"devices": devices, "configState": state}]}
        return {"status": self.status} | (groups if self.completed else {})

    def write_spec(self, cdi_dir, edits=None):
        devices = [
            {"name": cdi_id.partition("=")[2], "containerEdits": edits or {"env": ["FROM=go"]}}
            for cdi_id in self.cdi_ids
        ]
        path = cdi_dir / f"{KIND.replace('/', '-')}_{self.uid}.yaml"
        cdi_dir.mkdir(exist_ok=True)
        spec = {"cdiVersion": "0.5.0", "kind": KIND, "devices": devices}
        path.write_text(yaml.safe_dump(spec, explicit_start=True))
        return path


def _encode(value):
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.replace("<", r"\u003c").replace(">", r"\u003e").replace("&", r"\u0026").encode()


def _signed(body):
    printed = str(list(_encode({"checksum": 0} | body))).replace(",", "")
    fnv = 0x811C9DC5
    for character in f"([]uint8){printed}":
        fnv = ((fnv ^ ord(character)) * 0x01000193) & 0xFFFFFFFF
    return {"checksum": fnv} | body


def checkpoint(claims, boot=None):
    """With a boot id it has v1 and v2, and otherwise v1 alone."""
    claims = sorted(claims, key=lambda claim: claim.uid)
    document = _signed(
        {"v1": {"preparedClaims": {c.uid: c.entry() for c in claims if c.completed}}}
    )
    if boot:
        states = {True: "PrepareCompleted", False: "PrepareStarted"}
        entries = {c.uid: {"checkpointState": states[c.completed]} | c.entry() for c in claims}
        document["v2"] = _signed({"preparedClaims": entries, "nodeBootID": boot})
    return _encode(document)


def boot_id(root):
    return (root / "proc/sys/kernel/random/boot_id").read_text().strip()
