import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugin.model.quantity import format_quantity, parse_quantity


@pytest.mark.parametrize(
    ("amount", "text"),
    [
        (0, "0"),
        (132, "132"),
        (2000, "2k"),
        (128_000, "125Ki"),
        (85_520_809_984, "81559Mi"),
        (80 * 2**30, "80Gi"),
    ],
)
def test_amounts_are_written_as_the_api_server_stores_them(amount, text):
    assert format_quantity(amount) == text


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("1.5Gi", 3 * 2**29),
        (".5Ki", 512),
        ("+2M", 2_000_000),
        ("1E", 10**18),
        ("1E3", 1000),
        ("15e-1", 2),
        ("1m", 1),
    ],
)
def test_every_notation_is_read_and_rounded_up(text, amount):
    assert parse_quantity(text) == amount


@pytest.mark.parametrize("text", ["", "Gi", "1GB", "1K", "1gi", "1 Gi", "1Gi\n", "1e999999", "nan"])
def test_other_text_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as 512Mi"):
        parse_quantity(text)


@given(st.integers(0, 2**20), st.sampled_from([1000, 1024]), st.integers(0, 6))
def test_an_amount_survives_a_round_trip(count, base, power):
    amount = count * base**power
    assert parse_quantity(format_quantity(amount)) == amount
