"""Parses and formats Kubernetes quantities, such as `512Mi`."""

import math
import re
from fractions import Fraction

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", start=1)}
_DECIMAL = {letter: Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", start=-3)}
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]{1,32}(?:\.[0-9]{0,32})?|\.[0-9]{1,32}))"
    r"(?:([KMGTPE]i)|([numkMGTPE])|[eE]([+-]?[0-9]{1,2}))?"
)

MIB = 1024**2


def format_quantity(amount: int) -> str:
    """The canonical binary form, so that what we send is what the server stores."""
    for suffix, unit in reversed(_BINARY.items()):
        if amount and amount % unit == 0:
            return f"{amount // unit}{suffix}"
    for suffix in "EPTGMk":  # Without a binary suffix, the server reads it as decimal.
        if amount and amount % _DECIMAL[suffix] == 0:
            return f"{amount // _DECIMAL[suffix]}{suffix}"
    return str(amount)


def parse_quantity(text: str) -> int:
    """The amount, rounded up as Kubernetes does. Raises ValueError."""
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a quantity such as 512Mi or 10Gi")
    number, binary, decimal, exponent = match.groups()
    if binary:
        scale = Fraction(_BINARY[binary])
    elif decimal:
        scale = _DECIMAL[decimal]
    else:
        scale = Fraction(10) ** int(exponent or 0)
    return math.ceil(Fraction(number) * scale)
