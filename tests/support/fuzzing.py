"""Input that is nearly right, which gets further into a parser than noise does."""

import copy

from hypothesis import settings
from hypothesis import strategies as st

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)

_AWKWARD = [
    *" \t\n\r\0-:,;=*&!#\"'\\/[]{}.",
    *("..", "<<", "---", "*a", "&a ", "\\ud800", "\\u0000", "1e999", "9" * 5000, "²", "٣"),
]
words = st.sampled_from(_AWKWARD) | st.text(max_size=8)
_scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | words
values = _scalars | st.lists(_scalars, max_size=2) | st.dictionaries(words, _scalars, max_size=2)


@st.composite
def garbled(draw, *samples: bytes) -> bytes:
    """A sample with a few stretches replaced."""
    data = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        start, length = draw(st.integers(0, len(data))), draw(st.integers(0, 6))
        patch = draw(words.map(str.encode) | st.binary(max_size=3))
        data = data[:start] + patch + data[start + length :]
    return data


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


@st.composite
def reshaped(draw, *samples):
    """A sample of JSON with one part removed, or replaced by a value of any type."""
    document = copy.deepcopy(draw(st.sampled_from(samples)))
    places = list(_places(document))
    parent, key = places[draw(st.integers(0, len(places) - 1))]
    if draw(st.integers(0, 4)) == 4:
        del parent[key]
    else:
        parent[key] = draw(values)
    return document
