"""The manifests in examples/, fitted to the test cluster."""

from collections.abc import Sequence

import yaml

from tests.cluster.kube import Kube
from tests.cluster.manifests import SLEEP, Object, at_address, cel
from tests.rigs.cluster.layout import DEBIAN_IMAGE, REPOSITORY

FOLDER = REPOSITORY / "examples"

FEATURES = {
    "device-plugin",
    "mig-dynamic",
    "mig-static",
    "mps",
    "nvlink",
    "shares-by-count",
    "shares-by-memory",
    "time-slicing",
}
"""variants/test_gates_on.py runs these, and test_examples.py all the others."""


def example(kube: Kube, name: str, *, on: Sequence[str] = (), stay: bool = False) -> list[Object]:
    """Its claims may take only the GPUs `on`, if given. With `stay` its pods keep running."""
    manifests = list(yaml.safe_load_all((FOLDER / f"{name}.yaml").read_text()))
    for manifest in manifests:
        metadata, spec = manifest["metadata"], manifest.get("spec", {})
        metadata.pop("namespace", None)
        if manifest["kind"] == "Namespace":
            metadata["name"] = kube.namespace
        if on and manifest["kind"] == "ResourceClaimTemplate":
            [request] = spec["spec"]["devices"]["requests"]
            request["exactly"].setdefault("selectors", []).extend(cel([at_address(*on)]))
        for container in spec.get("containers", []):
            container["image"] = DEBIAN_IMAGE
            if stay:
                script = f'"$@" || exit; {SLEEP[-1]}'
                container["command"] = ["sh", "-c", script, "-", *container["command"]]
    return manifests
