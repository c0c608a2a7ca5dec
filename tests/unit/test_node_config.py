import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugin.config.node_config import Identity, NodeConfig, parse_node_config
from plugin.model.errors import PluginError
from plugin.model.roles import Role

GPUS = (
    Identity("0000:01:00.0", ("GPU-aa",), ("NVIDIA H100 80GB HBM3",)),
    Identity("0000:4a:00.0", ("GPU-bb",), ("NVIDIA H100 80GB HBM3",)),
    Identity("0008:01:00.0", ("GPU-cc",), ("Tesla T4",)),
)
PLAIN = "gpus:\n- select: 0000:01:00.0\n  exclude: true\n"


def parse(data):
    return parse_node_config(data.encode() if isinstance(data, str) else data, "roles.yaml")


def excluded(data):
    config = parse(data)
    return [index for index, gpu in enumerate(GPUS) if config.role_of(gpu, Role()).exclude]


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("0000:01:00.0", [0]),  # YAML 1.1 reads this as a number in base 60.
        ("01:00.0", [0]),
        ("00000000:4A:00.0", [1]),
        ("[0000:01:00.0, 0008:01:00.0]", [0, 2]),
        ("gpu-BB", [1]),
        ('"*h100*"', [0, 1]),
        ("Tesla T4  # the old one", [2]),
        ("'*'", [0, 1, 2]),
    ],
)
def test_case_30_gpus_are_selected_by_address_uuid_or_product(select, expected):
    assert excluded(f"gpus:\n- select: {select}\n  exclude: true\n") == expected


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("true", "Yes"),
        PLAIN.replace("true", '"true"'),
        PLAIN.replace("-", " "),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"---\n{PLAIN}---\n",
        '{\n\t"gpus": [\n\t\t{"select": "0000:01:00.0", "exclude": true}\n\t]\n}',
        "gpus:\n- &out {select: GPU-zz, exclude: true}\n- <<: *out\n  select: GPU-aa\n",
    ],
)
def test_a_file_means_the_same_however_it_was_typed_or_saved(data):
    assert excluded(data) == [0]


@pytest.mark.parametrize("text", ["gpus: []", "gpus:", "{}"])
def test_a_file_may_set_no_roles(text):
    assert parse(text) == NodeConfig()


def test_every_entry_applies_and_the_last_value_of_a_key_wins():
    text = """
    gpus:
    - {select: "*", exclude: true}
    - {select: GPU-bb, exclude: false}
    - {select: GPU-cc}
    """
    assert excluded(text) == [0, 2]


def test_case_30_a_selector_that_matches_nothing_is_reported_with_its_place():
    [selector] = parse("gpus:\n- select: [GPU-aa, GPU-zz]\n").unmatched(GPUS)
    assert (selector.text, selector.place) == ("GPU-zz", "roles.yaml:2:20")


@pytest.mark.parametrize(
    ("data", "place", "message"),
    [
        ("# nothing yet\n", "", "the file is empty"),
        (b"gpus: \xff", "", "byte 6 is not UTF-8"),
        ("gpus: \0", "", "not valid YAML"),
        ("gpu: []", ":1:1", "unknown key 'gpu'; use gpus"),
        ("- select: a", ":1:1", "expected `key: value`"),
        ("gpus:\n\t- select: a", ":2:1", "not valid YAML: .*use spaces, not tabs"),
        (f"```yaml\n{PLAIN}```", ":1:1", "remove the Markdown fences"),
        ('// roles\n{"gpus": []}', ":2:8", "start a comment with #"),
        ("gpus:\n- exclude: true", ":2:3", "no `select`"),
        ("gpus:\n- select: []", ":2:3", "no `select`"),
        ("gpus:\n- select: ''", ":2:11", "empty selector"),
        ("gpus:\n- select: {a: b}", ":2:11", "expected a single value"),
        ("gpus:\n- select: 0000:4a:00", ":2:11", "not a PCI address"),
        ("gpus:\n- select: 4a:00.0 and 61:00.0", ":2:11", r"or a \[list\]"),
        ("gpus:\n- select: 4a:00.0, 61:00", ":2:11", "'61:00' is not a PCI address"),
        ('gpus:\n- select: "*H100*\u201d', ":2:19", "replace any curly quotes"),
        ("gpus:\n- select: *H100*", ":2:16", "quote a value that starts with"),
        (PLAIN.replace("exclude", "exlude"), ":3:3", "unknown key 'exlude'"),
        (PLAIN.replace("true", "maybe"), ":3:12", "'maybe' is not true or false"),
        (f"{PLAIN}  exclude: false", ":4:3", "given twice"),
        (f"{PLAIN}---\n{PLAIN}", ":5:1", "a second document"),
    ],
)
def test_an_error_gives_the_place_and_the_fault(data, place, message):
    with pytest.raises(PluginError, match=f"^roles.yaml{place}: .*{message}"):
        parse(data)


def alias_bomb(opening, closing):
    levels = (f"a{n + 1}: &a{n + 1} {opening}{f'*a{n}, ' * 9}{closing}\n" for n in range(30))
    return "a0: &a0 {select: x}\n" + "".join(levels)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(alias_bomb("[", "]"), id="aliases"),
        pytest.param(alias_bomb("{<<: [", "]}"), id="merges"),
        pytest.param("&self {<<: *self}", id="cycle"),
        pytest.param("[" * 5000, id="depth"),
        pytest.param("#" * (2**20 + 1), id="size"),
    ],
)
def test_a_file_that_would_exhaust_memory_or_the_stack_is_refused(text):
    with pytest.raises(PluginError, match=r"too large|larger than"):
        parse(text)


@pytest.mark.parametrize("escape", [r"\U00110000", r"\UFFFFFFFF"])
def test_an_escape_beyond_unicode_is_an_error_in_the_file(escape):
    with pytest.raises(PluginError, match=r"^roles\.yaml"):
        parse(f'gpus:\n- select: "{escape}"\n')


WORDS = [*"[]{},:\"'\\*&!|>?#%\t\n ", "gpus: ", "select: ", "exclude: ", "- ", "<<: ", "&a ", "*a "]


@given(st.binary() | st.lists(st.sampled_from(WORDS)).map("".join))
def test_any_bytes_give_roles_or_an_error_that_names_the_file(data):
    try:
        assert set(excluded(data)) <= {0, 1, 2}
    except PluginError as error:
        assert str(error).startswith("roles.yaml")
