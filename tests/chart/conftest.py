"""Tests of what the chart renders, which need helm and no cluster."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.rigs.cluster.layout import REPOSITORY
from tests.rigs.cluster.tools import install_helm
from tests.support.tiers import require


class Objects(list):
    def of(self, *kinds):
        return [item for item in self if item["kind"] in kinds]

    def one(self, kind):
        [item] = self.of(kind)
        return item

    def pod(self, kind):
        return self.one(kind)["spec"]["template"]["spec"]

    def container(self, kind):
        [container] = self.pod(kind)["containers"]
        return container


@pytest.fixture(scope="session")
def helm():
    if shutil.which("micromamba"):
        return install_helm()
    require(shutil.which("helm"), "needs helm, or conda-forge's micromamba to fetch it")
    return "helm"


@pytest.fixture(scope="session")
def render(helm):
    """Runs `helm template`, and raises ValueError with helm's message if that fails."""

    def render(*flags, release="gpu-dra", namespace="gpus", chart=REPOSITORY / "chart", **values):
        values = {"image": {"repository": "example.com/gpu-dra"}, **values}
        argv = [helm, "template", release, chart, f"--namespace={namespace}", "--values=-", *flags]
        done = subprocess.run(argv, input=json.dumps(values), capture_output=True, text=True)
        if done.returncode:
            raise ValueError(done.stderr)
        return Objects(filter(None, yaml.safe_load_all(done.stdout)))

    return render
