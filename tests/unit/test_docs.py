"""The reference says what the code does."""

import ast
import re
from pathlib import Path

from plugin.cli import flags
from plugin.config import gates
from plugin.config.node_config import parse_node_config
from plugin.model.availability import Reason, State
from plugin.runtime import metrics

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def test_every_flag_is_listed_with_its_variables_and_default():
    rows = re.findall(r"^\| `--([\w-]+)`[^|]*\| (.*?) \| `?(.*?)`? \|", REFERENCE, re.MULTILINE)
    assert rows == [
        (flag.name, ", ".join(f"`{name}`" for name in flag.environment), flag.default)
        for flag in (*flags.SERVE, *flags.LOGGING)
    ]
    assert [flag.name for flag in flags.INERT if f"`--{flag.name}`" not in REFERENCE] == []


def test_every_gate_is_listed():
    known = (*gates.ON_BY_DEFAULT, *gates.OPT_IN, *gates.UNSUPPORTED, *gates.INERT)
    assert [gate for gate in known if f"`{gate}`" not in REFERENCE] == []


def test_every_metric_is_listed():
    page = (ROOT / "docs/status.md").read_text()
    exported = {family.name for family in metrics.REGISTRY.collect() if "_dra_" in family.name}
    listed = re.findall(r"`(\w+_dra_\w+?)(?:_total)?`", page)
    assert set(listed) == exported


def test_every_gpu_state_and_reason_is_listed():
    page = (ROOT / "docs/status.md").read_text()
    assert [word for word in (*State, *Reason) if f"`{word}`" not in page] == []


def test_every_module_and_class_says_what_it_is_for():
    silent = []
    for path in (*ROOT.glob("plugin/**/*.py"), *ROOT.glob("cdi/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node):
                silent.append(f"{path.relative_to(ROOT)} {getattr(node, 'name', '')}")
    assert silent == []


def test_the_node_configuration_example_is_valid():
    [example] = re.findall(r"```yaml\n(gpus:.*?)```", REFERENCE, re.DOTALL)
    assert len(parse_node_config(example.encode(), "example").rules) == example.count("select:")


def test_links_between_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
