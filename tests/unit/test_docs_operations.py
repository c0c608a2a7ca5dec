"""The pages for the person on call say what the code does."""

import ast
import re
import textwrap
from pathlib import Path

from plugin.cli.validate import Result, check
from plugin.doctor.finding import Finding
from plugin.model import report
from plugin.model.roles import Role

ROOT = Path(__file__).parents[2]
SOURCES = [
    path for path in ROOT.glob("plugin/**/*.py") if "sim" not in path.relative_to(ROOT).parts
]
NODES = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))]


def page(name):
    return (ROOT / f"docs/{name}.md").read_text()


def column(index):
    """What is in backquotes there, in the tables of messages."""
    rows = [line.split(" | ") for line in page("troubleshooting").splitlines()]
    return {text for row in rows if len(row) == 3 for text in re.findall("`(.+?)`", row[index])}


def first_arguments(*functions):
    calls = (n for n in NODES if isinstance(n, ast.Call) and ast.unparse(n.func) in functions)
    return {call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant)}


def test_every_reason_has_an_entry_and_no_other_does():
    assert column(0) == first_arguments("Problem") > {"DriverMissing"}


def test_every_quoted_message_is_in_the_source():
    strings = [n.value for n in NODES if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    source = "\0".join(strings)
    assert len(quoted := column(1)) > 40
    assert [fragment for fragment in quoted if fragment not in source] == []


def test_every_json_field_and_check_is_listed():
    parts = (report.GpuReport, report.MigReport, report.InstanceReport, report.ClaimReport)
    parts += (report.DeviceReport, Finding, Result)
    names = {name for part in parts for name in part.__struct_encode_fields__}
    names |= first_arguments("Finding", "failures")
    assert [name for name in names if f"`{name}`" not in page("commands")] == []


def test_the_roles_page_has_every_key_and_valid_examples():
    assert [key for key in Role.__struct_fields__ if f"| `{key}` |" not in page("roles")] == []
    first, second = re.findall(r"```yaml\n(.*?) *```", page("roles"), re.DOTALL)
    for example in (first, second):
        check(textwrap.dedent(example).encode(), result := Result("example"))
        assert (result.kind, result.errors) == ("node configuration", [])
