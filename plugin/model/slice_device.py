"""A device as a ResourceSlice lists it, whichever driver it is of."""

from collections.abc import Mapping

from msgspec import Struct


class Version(Struct, frozen=True):
    """An attribute that selectors compare as a semantic version."""

    text: str


Attribute = bool | int | str | Version


class Range(Struct, frozen=True):
    """How much of a capacity one claim may ask for, and what it gets if it does not ask."""

    default: int
    least: int
    step: int


class CounterSet(Struct, frozen=True):
    """What the overlapping devices draw on, such as the MIG placements of one GPU."""

    name: str
    counters: dict[str, int]


class Taint(Struct, frozen=True):
    """Keeps new pods off a device."""

    key: str
    value: str
    time: str


class SliceDevice(Struct, frozen=True):
    """What a driver publishes about one device."""

    name: str
    attributes: dict[str, Attribute]
    capacity: dict[str, int] = {}
    exists: bool = True
    """False if prepare has to create it. Such a device is listed only along with its counters."""
    counter_set: CounterSet | None = None
    consumes: dict[str, int] = {}
    shares: dict[str, Range] | None = None
    """By capacity, if several claims may have it at once."""
    taint: Taint | None = None


def encode_attribute_values(
    attributes: Mapping[str, Attribute],
) -> dict[str, dict[str, bool | int | str]]:
    """Attributes in the Kubernetes API's form."""
    kinds = {bool: "bool", int: "int", str: "string"}
    return {
        name: {"version": value.text} if isinstance(value, Version) else {kinds[type(value)]: value}
        for name, value in attributes.items()
    }
