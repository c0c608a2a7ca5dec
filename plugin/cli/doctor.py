"""`gpu-dra doctor`: runs every check of the node and the cluster, and prints the findings."""

from collections.abc import Iterator
from contextlib import suppress

from cdi.root import Root
from plugin.cli import node
from plugin.cli.output import print_json, print_table
from plugin.cli.parsing import Parser
from plugin.config.settings import Settings
from plugin.doctor import cluster
from plugin.doctor.finding import Finding
from plugin.doctor.node import check_driver, check_gpus, check_iommu, check_kubelet, check_state
from plugin.doctor.runtime import check_cdi
from plugin.kube.api import Api, ApiError, ApiUnavailable, Throttle
from plugin.model.report import NodeReport


def run(prog: str, argv: list[str]) -> int:
    parser = Parser(prog, "Check all that GPUs need on this node. Any failure exits 1.")
    options, settings = node.parse(parser, argv)
    findings = list(_diagnose(node.node_report(settings), settings))
    failed = any(finding.status == "fail" for finding in findings)
    if options.output == "json":
        print_json({"ok": not failed, "findings": findings})
    else:
        rows = (
            (f.check, f.status.upper() if f.status == "fail" else f.status, f.message)
            for f in findings
        )
        print_table(("CHECK", "RESULT", "FINDING"), rows)
    return int(failed)


def _diagnose(report: NodeReport, settings: Settings) -> Iterator[Finding]:
    setup = report.setup
    runtime = None
    yield from check_driver(report)
    yield from check_gpus(report)
    yield from check_iommu(report)
    yield from check_kubelet(report, settings.data_dir)
    yield from check_state(report)
    if not setup.with_dra:
        yield Finding("API", "skip", "the device plugin needs no API server")
    elif not setup.node_name:
        yield Finding("API", "fail", "the node's name is missing; set --node-name or NODE_NAME")
    else:
        try:
            api = Api(setup.kubeconfig, Throttle())  # It is the daemon's rights that matter.
            yield from cluster.check_api(api, report)
            yield from cluster.check_rbac(api, report)
            with suppress(ApiError):
                runtime = cluster.runtime_version(api, setup.node_name)
        except ApiError as error:
            yield Finding("API", "fail", _with_advice(error))
    if setup.needs_cdi:
        yield check_cdi(Root("/", setup.host_root), setup.cdi_root, runtime)
    else:
        yield Finding("CDI", "skip", "no device list strategy uses it")


def _with_advice(error: ApiError) -> str:
    """Add advice to a failed request. Other errors, such as missing credentials, have their own."""
    if isinstance(error, ApiUnavailable) or error.status:
        return f"{error}; check the network and our credentials"
    return str(error)
