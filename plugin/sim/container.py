"""Simulates how a container runtime resolves CDI device ids into a container's contents."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from plugin.sim.objects import Json


@dataclass
class Container:
    """What the CDI specs give one container.

    `nodes` and `mounts` map paths in the container to paths on the host.
    """

    env: dict[str, str] = field(default_factory=dict)
    nodes: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)
    hooks: list[Json] = field(default_factory=list)


def create_container(cdi_dir: Path, ids: Iterable[str]) -> Container:
    """Apply the ids' edits. Raises LookupError for a missing id or host path, as runtimes fail."""
    container = Container()
    numbered = set()
    for edits in _edits(cdi_dir, set(ids)):
        container.env |= dict(entry.split("=", 1) for entry in edits.get("env", []))
        container.nodes |= {n["path"]: n["hostPath"] for n in edits.get("deviceNodes", [])}
        container.mounts |= {m["containerPath"]: m["hostPath"] for m in edits.get("mounts", [])}
        numbered |= {n["hostPath"] for n in edits.get("deviceNodes", []) if n.get("major")}
        container.hooks += edits.get("hooks", [])
    for path in (*container.nodes.values(), *container.mounts.values()):
        if path not in numbered and not os.path.exists(path):
            raise LookupError(f"{path} does not exist on the host")
    return container


def _edits(cdi_dir: Path, wanted: set[str]) -> Iterator[Json]:
    for path in cdi_dir.glob("*.json"):
        try:
            spec = json.loads(path.read_bytes())
        except FileNotFoundError:
            continue
        devices = {f"{spec['kind']}={device['name']}": device for device in spec["devices"]}
        if chosen := wanted & devices.keys():
            wanted -= chosen
            yield spec.get("containerEdits", {})
            yield from (devices[name]["containerEdits"] for name in sorted(chosen))
    if wanted:
        raise LookupError(f"unresolvable CDI devices {', '.join(sorted(wanted))}")
