"""`gpu-dra validate`. It needs no node and no cluster."""

import re
import sys
from collections.abc import Iterator

from msgspec import Struct

from plugin.cli.node import add_output
from plugin.cli.output import print_json, print_table
from plugin.cli.parsing import Parser
from plugin.model.document import MAX_BYTES, Node, read_documents
from plugin.model.errors import PluginError
from plugin.model.manifest import config_errors
from plugin.model.plugin_config import parse_plugin_config
from plugin.model.roles import parse_node_config

_PLUGIN_KEYS = {"version", "flags", "sharing", "imex"}


class Result(Struct):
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
        if notes := notes + [("warning:", text) for result in results for text in result.warnings]:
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
            parse_node_config(data, result.file).check()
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
    kind, metadata = (
        entries["kind"].text(),
        entries["metadata"].mapping() if "metadata" in entries else {},
    )
    where = (
        f"{manifest.place}: {kind} {metadata['name'].text() if 'name' in metadata else ''}".strip()
    )
    result.errors += (f"{where}: {error}" for error in config_errors(manifest.value()))
    # A ConfigMap may carry either of our configuration files, among anyone else's.
    for key, node in (
        entries["data"].mapping().items() if kind == "ConfigMap" and "data" in entries else ()
    ):
        if _is_ours(text := str(node.value())):
            check(text.encode(), inner := Result(f"{where}: {key}"))
            result.errors += inner.errors
            result.warnings += inner.warnings


def _is_ours(text: str) -> bool:
    keys = set(re.findall(r'^(?:\{\s*")?(\w+)"?:', text, re.MULTILINE))
    return bool(keys & {"gpus", "sharing"}) or keys >= {"version", "flags"}
