"""Tests against a real Kubernetes node, which tests/rigs/cluster provides."""

import os
from collections.abc import Iterator

import pytest

from tests.cluster.kube import Kube, temporary_namespace
from tests.support.tiers import require


@pytest.fixture(scope="session", autouse=True)
def on_the_node() -> None:
    """Keep these tests away from whatever other cluster KUBECONFIG may name."""
    require("CLUSTER_NODE" in os.environ, "needs the test cluster: run `make test-cluster`")


@pytest.fixture
def kube() -> Iterator[Kube]:
    with temporary_namespace() as kube:
        yield kube
