"""Checks a plugin's answers, so that a wrong one earns no figure."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from tests.rigs.bench.common import REQUEST_NAME, BenchError, Json, require
from tests.rigs.bench.scheduler import Claim, Device


class Checker:
    """Compares the plugin's answers with the allocation and the CDI specs on disk."""

    def __init__(self, cdi_dir: Path) -> None:
        self._dir = cdi_dir
        self._parsed: dict[tuple[str, int, int, int], dict[str, Json]] = {}
        self._device_by_nodes: dict[frozenset[str], Device] = {}
        # Whatever exists before the first prepare belongs to no claim and may stay.
        self._static_ids = set(self._scan())
        self._static_files = set(os.listdir(cdi_dir))

    def _scan(self) -> dict[str, Json]:
        """Maps each CDI id on disk to its container edits."""
        parsed = {}
        for entry in list(os.scandir(self._dir)):
            if entry.name.endswith((".json", ".yaml")):
                stat = entry.stat()
                key = (entry.path, stat.st_ino, stat.st_size, stat.st_mtime_ns)
                parsed[key] = self._parsed.get(key) or self._parse(Path(entry.path))
        self._parsed = parsed
        edits = {cdi_id: e for spec in parsed.values() for cdi_id, e in spec.items()}
        require(len(edits) == sum(map(len, parsed.values())), "two spec files define one CDI id")
        return edits

    @staticmethod
    def _parse(path: Path) -> dict[str, Json]:
        loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
        try:
            text = path.read_text()
            spec = json.loads(text) if path.suffix == ".json" else yaml.load(text, loader)
            require(spec["cdiVersion"], f"{path} has an empty cdiVersion")
            return {f"{spec['kind']}={d['name']}": d["containerEdits"] for d in spec["devices"]}
        except (ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            raise BenchError(f"{path} is not a CDI spec: {error!r}") from error

    @staticmethod
    def _result(claim: Claim, response: Any) -> Any:
        uids = [entry.uid for entry in response.claims]
        require(uids == [claim.uid], f"asked about claim {claim.uid}, answer covers {uids}")
        result = response.claims[0].result
        require(not result.error, f"{claim.name}: plugin reported: {result.error}")
        return result

    def prepared(self, claim: Claim, response: Any) -> None:
        on_disk = self._scan()
        devices = self._result(claim, response).devices
        got = [(d.pool, d.name, list(d.requests)) for d in devices]
        wanted = [(claim.device.pool, claim.device.name, [REQUEST_NAME])]
        require(got == wanted, f"{claim.name}: allocated {wanted}, prepared {got}")
        ids = sorted(devices[0].cdi_ids)
        require(ids, f"{claim.name}: no CDI ids in the answer")
        require(claim.cdi_ids in ([], ids), f"{claim.name}: repeated prepare changed the CDI ids")
        for cdi_id in ids:
            require(on_disk.get(cdi_id), f"{cdi_id} does not resolve to a device in {self._dir}")
        nodes = frozenset(n["path"] for i in ids for n in on_disk[i].get("deviceNodes", []))
        if nodes:
            owner = self._device_by_nodes.setdefault(nodes, claim.device)
            require(owner == claim.device, f"{claim.device.name} got the nodes of {owner.name}")
        claim.cdi_ids = ids

    def unprepared(self, claim: Claim, response: Any) -> None:
        left = (set(claim.cdi_ids) - self._static_ids) & set(self._scan())
        self._result(claim, response)
        require(not left, f"still on disk after unprepare: {sorted(left)}")

    def still_prepared(self, claims: Sequence[Claim]) -> None:
        lost = {cdi_id for claim in claims for cdi_id in claim.cdi_ids} - set(self._scan())
        require(not lost, f"CDI ids of prepared claims disappeared: {sorted(lost)}")

    def nothing_left(self) -> None:
        left = set(os.listdir(self._dir)) - self._static_files
        require(not left, f"files left in {self._dir} with no claim prepared: {sorted(left)}")
