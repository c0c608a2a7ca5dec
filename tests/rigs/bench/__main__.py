"""Measures any DRA kubelet plugin from the outside. See docs/performance.md."""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import grpc

from tests.rigs.bench.api import Api
from tests.rigs.bench.common import BenchError
from tests.rigs.bench.node import gpu_node
from tests.rigs.bench.report import Results, render_table, summarize
from tests.rigs.bench.scenarios import Options, Round, Samples
from tests.rigs.bench.scheduler import Scheduler


def plugin_argument(text: str) -> tuple[str, str]:
    name, _, command = text.partition("=")
    if not re.fullmatch(r"[\w.-]+", name) or not command.strip():
        raise argparse.ArgumentTypeError("expected NAME=COMMAND")
    return name, command


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def absolute(text: str) -> Path:
    return Path(text).absolute()


def parse_options() -> Options:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--plugin",
        dest="plugins",
        action="append",
        type=plugin_argument,
        metavar="NAME=COMMAND",
        help="plugin to measure, repeatable; the first is the baseline of the ratios. COMMAND "
        "may use {node}, {kubeconfig}, {registry_dir}, {cdi_dir} and {state_dir}, or {flags} "
        "for all of them. By default, gpu-dra",
    )
    add("--kubeconfig", type=absolute, default=os.environ.get("KUBECONFIG"))
    add("--node-name", default="dra-bench", help="created if missing (default: %(default)s)")
    add("--registry-dir", type=absolute, help="default: a new directory for each cold start")
    add("--cdi-dir", type=absolute, help="default: a new directory for each cold start")
    add("--work-dir", type=absolute, help="existing parent of the scratch directories")
    add("--devices", default=".*", metavar="REGEX", help="names of the devices to allocate")
    add("--only", default="", metavar="REGEX", help="names of the scenarios to run")
    add("--json", type=Path, metavar="FILE", help="also write JSON; '-' replaces the table")
    add("--held", type=count, nargs="*", default=[100], help="claims held (default: 100)")
    for flag, kind, default, text in (
        ("--rounds", count, 3, "passes per plugin"),
        ("--starts", count, 5, "cold starts, and restarts, per round"),
        ("--samples", count, 60, "back-to-back calls per round; spaced 1/2, held 1/4 of it"),
        ("--bursts", count, 4, "bursts per round"),
        ("--burst-size", count, 8, "most devices to use"),
        ("--pace", float, 0.25, "seconds between spaced claims"),
        ("--rest", float, 2.0, "seconds between scenarios and between bursts"),
        ("--idle", float, 20.0, "seconds of idle measurement"),
    ):
        add(flag, type=kind, default=default, help=f"{text} (default: %(default)s)")
    options = Options(**vars(parser.parse_args()))
    if not options.kubeconfig:
        parser.error("give the --kubeconfig of a disposable cluster")
    options.plugins = options.plugins or []
    if len(dict(options.plugins)) != len(options.plugins):
        parser.error("plugin names must differ")
    return options


def measure(options: Options, scheduler: Scheduler) -> tuple[Results, dict[str, str]]:
    """Interleaves the plugins' rounds. A plugin that fails once gets no figures."""
    rounds: dict[str, list[Samples]] = {name: [] for name, _ in options.plugins}
    failures: dict[str, str] = {}
    for number in range(1, options.rounds + 1):
        for name, command in options.plugins if number % 2 else options.plugins[::-1]:
            if name in failures:
                continue
            print(f"round {number}/{options.rounds}: {name}", file=sys.stderr)
            with tempfile.TemporaryDirectory(prefix="dra-", dir=options.work_dir) as work:
                current = Round(options, scheduler, command, Path(work))
                try:
                    rounds[name].append(current.run())
                except (BenchError, grpc.RpcError, OSError) as error:
                    failures[name] = str(error)
                    log = current.log.read_text(errors="replace") if current.log.exists() else ""
                    print(*log.splitlines()[-10:], sep="\n", file=sys.stderr)
                    print(f"FAILED {name}: {error}", file=sys.stderr)
    return {name: summarize(r) for name, r in rounds.items() if name not in failures}, failures


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        scheduler = Scheduler(Api(options.kubeconfig), options.node_name)
        with scheduler.installed(), gpu_node() as ours:
            options.plugins = options.plugins or [("gpu-dra", ours)]
            version = scheduler.api.request("GET", "/version")["gitVersion"]
            results, failures = measure(options, scheduler)
    except (BenchError, OSError) as error:
        print(f"dra-bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    environment = {"kubernetes": version, "cpus": os.cpu_count()}
    report = {"environment": environment, "results": results, "failures": failures}
    document = json.dumps(report, indent=2, default=vars)
    if options.json == Path("-"):
        print(document)
    else:
        if results:
            print(render_table(results))
        if options.json:
            options.json.write_text(document + "\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
