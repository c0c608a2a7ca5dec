"""`gpu-dra validate`: checks configuration files and manifests, with no node or cluster."""

import re
import sys
from collections.abc import Iterator

from msgspec import Struct

from plugin.cli.node import add_output
from plugin.cli.output import print_json, print_table
from plugin.cli.parsing import Parser
from plugin.config.document import MAX_BYTES, Node, read_documents
from plugin.config.node_config import parse_node_config
from plugin.config.plugin_config import parse_plugin_config
from plugin.model.errors import PluginError
from plugin.model.manifest import config_errors

_PLUGIN_KEYS = {"version", "flags", "sharing", "imex"}


class Result(Struct):
    """The kind of one file, and the errors and warnings found in it."""

    file: str
    kind: str = "unknown"
    errors: list[str] = []
    warnings: list[str] = []


def run(prog: str, argv: list[str]) -> int:
    parser = Parser(prog, "Check node configuration, device-plugin configuration and manifests.")
    parser.add_argument("files", metavar="FILE", nargs="+", help="- for standard input")
    add_output(parser)
    options = parser.parse_args(argv)
    results = list(map(_check_file, options.files))
    if options.output == "json":
        print_json({"files": results})
    else:
        rows = ((r.file, r.kind, "invalid" if r.errors else "ok") for r in results)
        print_table(("FILE", "KIND", "RESULT"), rows)
        notes = [("error:", text) for result in results for text in result.errors]
        notes += [("warning:", text) for result in results for text in result.warnings]
        if notes:
            print()
            print_table(("", ""), notes, gap=1)
    return int(any(result.errors for result in results))


def _check_file(path: str) -> Result:
    result = Result(path.encode(errors="replace").decode())
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            check(file.read(MAX_BYTES + 1), result)
    except OSError as error:
        result.errors.append(f"cannot read {result.file}: {error.strerror}")
    return result


def check(data: bytes, result: Result) -> None:
    try:
        roots = read_documents(data, result.file)
        keys = {key for root in roots[:1] for key in root.mapping()}
        if keys & {"apiVersion", "kind"}:
            result.kind = "manifest"
            for manifest in (manifest for root in roots for manifest in _manifests(root)):
                _check_manifest(manifest, result)
        elif "gpus" not in keys and {key.lower() for key in keys} & _PLUGIN_KEYS:
            result.kind = "device-plugin configuration"
            result.warnings += parse_plugin_config(data, result.file).ignored
        else:
            result.kind = "node configuration"
            config = parse_node_config(data, result.file)
            result.errors += config.selector_errors()
            result.warnings += config.selector_warnings()
            config.check()
    except PluginError as error:
        result.errors.append(str(error))


def _manifests(root: Node) -> Iterator[Node]:
    entries = root.mapping()
    if "kind" not in entries:
        root.fail("this document has no `kind`")
    if entries["kind"].text().endswith("List") and "items" in entries:
        for item in entries["items"].items():
            yield from _manifests(item)
    else:
        yield root


def _check_manifest(manifest: Node, result: Result) -> None:
    entries = manifest.mapping()
    kind = entries["kind"].text()
    metadata = entries["metadata"].mapping() if "metadata" in entries else {}
    name = metadata["name"].text() if "name" in metadata else ""
    where = f"{manifest.place}: {kind} {name}".strip()
    result.errors += (f"{where}: {error}" for error in config_errors(manifest.value()))
    if kind != "ConfigMap" or "data" not in entries:
        return
    # A ConfigMap may carry either of our configuration files, among anyone else's.
    for key, node in entries["data"].mapping().items():
        if _is_ours(text := str(node.value())):
            inner = Result(f"{where}: {key}")
            check(text.encode(), inner)
            result.errors += inner.errors
            result.warnings += inner.warnings


def _is_ours(text: str) -> bool:
    keys = set(re.findall(r'^(?:\{\s*")?(\w+)"?:', text, re.MULTILINE))
    return bool(keys & {"gpus", "sharing"}) or keys >= {"version", "flags"}
