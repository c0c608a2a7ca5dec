"""A `select:` value selects what was meant, or `gpu-dra validate` says what to write instead."""

import pytest

from plugin.cli.validate import Result, check
from plugin.config.node_config import Identity, parse_node_config
from plugin.model.device import vfio_uuid
from plugin.model.roles import Role

A = "GPU-5d0c0a3e-1f7b-4c55-9a61-0e8d2b7c4f10"
B = "GPU-12345678-aaaa-4bbb-8ccc-0123456789ab"
VFIO = vfio_uuid("0000:61:00.0")
GPUS = (
    Identity("0000:1a:00.0", (A,), ("NVIDIA H100 80GB HBM3",)),
    Identity("0000:4a:00.0", (B,), ("Tesla T4",)),
    Identity("0000:61:00.0", (VFIO,), ("GA100 [A100 SXM4 40GB]",)),
)


def curly(text):
    return f"\u201c{text}\u201d"


def file(select):
    return f"gpus:\n- select: {select}\n  exclude: true\n"


def validated(text):
    check(text.encode(), result := Result("f"))
    return result


def parse(text):
    return parse_node_config(text.encode(), "f")


def excluded(text):
    return [n for n, gpu in enumerate(GPUS) if parse(text).role_of(gpu, Role()).exclude]


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (f"{A},{B}", [0, 1]),
        (f"{A}, {B},", [0, 1]),
        (f"{A} {B}", [0, 1]),
        (f"{A}; 61:00.0", [0, 2]),
        (f"|\n    {A}\n    {B}", [0, 1]),
        (f"'[{A}, \"{B}\"]'", [0, 1]),
        ("0000:1a:00.0,0000:4a:00.0", [0, 1]),
        ("[1a:00.0 4a:00.0]", [0, 1]),
        ("1a:00.0\N{FULLWIDTH COMMA}4a:00.0", [0, 1]),
        ("1a:00.0, Tesla T4", [0, 1]),
        ("'*H100*, *A100*'", [0, 2]),
        (curly("*H100*"), [0]),
        (curly("0000:4a:00.0"), [1]),
        (f'"{curly(A)}"', [0]),
        (f"[{curly(A)}, {curly('Tesla T4')}]", [0, 1]),
        (f"[{curly(f'{A}, {B}')}]", [0, 1]),
        (f"{curly('*H100*')}, {curly('*T4')}", [0, 1]),
        ("\u2018Tesla T4\u2019", [1]),
        ("\u201eTesla T4\u201c", [1]),
        ('\u201cTesla T4"', [1]),
        (A.replace("-", "\N{EN DASH}"), [0]),
        (A.replace("-", "\N{NON-BREAKING HYPHEN}"), [0]),
        (A.replace("-", "\N{MINUS SIGN}"), [0]),
        (f"{A}\N{ZERO WIDTH SPACE}", [0]),
        (A.removeprefix("GPU-"), [0]),
        (VFIO, [2]),
        ("all", [0, 1, 2]),
        ("ALL", [0, 1, 2]),
        ("GA100 [A100 SXM4 40GB]", [2]),
        ("NVIDIA-H100-80GB-HBM3", [0]),
        ("'*[A,H]100*'", [0, 2]),
    ],
)
def test_a_value_selects_what_was_meant(select, expected):
    assert excluded(file(select)) == expected
    assert validated(file(select)) == Result("f", "node configuration")


@pytest.mark.parametrize(
    ("selects", "cause", "way_out"),
    [
        (["gpu-0", "GPU-7", "gpu-vfio-3", "gpu-0-mig-1g10gb-19-0"], "a device name", "devices`"),
        (["gpu-*", "gpu-0,gpu-1", "gpu-0 gpu-1", curly("gpu-0")], "a device name", "PCI address"),
        (["0", "[0, 1]", "0,1", "0 1", "0-3", "0\N{EN DASH}3", "'[0, 1]'"], "by index", "devices`"),
        (["GPU 0", "gpu0", "cuda:0"], "by index", "PCI address"),
        (["nvidia0", "/dev/nvidia0", "/dev/vfio/20"], "a device file", "PCI address"),
        ([f"MIG-{A[4:]}", f"MIG-{A}/1/0", "1g.10gb"], "a whole GPU", "PCI address"),
        ([A[:12], B[:12], A[:-1], A[4:17], f"{A[:12]}*", f"{A}0"], "whole UUID", "-o json"),
        ([f"'UUID: {A}'"], "text around a UUID", "the UUID alone"),
        (["PCI:0000:4a:00", "'*4a:00.0'", curly("0000:4a:00")], "not a PCI address", "such as"),
        (["4090"], "not a whole product name", '"*4090*"'),
        ([".*H100.*", "H100|A100"], "regular expression", '"*H100*"'),
        (["nvidia.com/gpu"], "a resource name", '"*"'),
        (["none", curly(""), "','"], "selects no GPU", "remove it"),
    ],
)
def test_a_value_that_can_never_match_fails_validation_but_still_loads(selects, cause, way_out):
    for select in selects:
        errors = validated(file(select)).errors
        assert errors, select
        assert all(e.startswith("f:2:") and cause in e and way_out in e for e in errors), errors
        assert excluded(f"{file(select)}- {{select: {B}, exclude: true}}") == [1]
        assert parse(file(select)).unmatched(GPUS) == parse(file(select)).selectors


@pytest.mark.parametrize(
    "product",
    [
        *("NVIDIA A100-SXM4-40GB", "A100-PCIE-40GB", "GRID A100D-80C", "NVIDIA GH200 480GB"),
        *("NVIDIA Graphics Device", "GK210GL [Tesla K80]", "A40", "GH100", "NVIDIA T400 4GB"),
        *("*4090*", "NVIDIA*", "*GPU*", "*MIG*", "[AN]*100*", "*", "?100*", "*[0-9]"),
    ],
)
def test_a_product_name_or_pattern_is_never_refused(product):
    text = file(f"'{product}'")
    assert validated(text).errors == []
    assert [selector.text for selector in parse(text).selectors] == [product]


def test_a_bare_model_is_a_warning():
    result = validated(file("H100"))
    assert result.errors == []
    assert result.warnings == [
        "f:2:11: 'H100' must be the whole product name; to match a part, write \"*H100*\""
    ]


def test_each_joined_selector_is_reported_unmatched_by_itself():
    [selector] = parse(file(f"{A}, 99:00.0")).unmatched(GPUS)
    assert selector.text == "99:00.0"


def test_typeset_keys_and_values_mean_the_same():
    clean = {"select": "*", "exclude": "false", "passthrough": "on-demand", "mig": "dynamic"}
    entries = (f"{curly(key)}: {curly(value)}" for key, value in clean.items())
    text = f"gpus: [{{{', '.join(entries)}}}]".replace("-", "\N{EN DASH}")
    assert parse(text).role_of(GPUS[0], Role()) == Role(passthrough="on-demand", mig="dynamic")
    assert parse(f"gpus: [{{select: x, shares: {curly(8)}}}]").rules[0].settings == {"shares": "8"}
