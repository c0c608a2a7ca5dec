"""Splits a `select:` value into selectors, and explains those that can never match a GPU."""

import re

from plugin.config.document import QUOTES, plain_characters
from plugin.model.gpu import parse_address

ADDRESS_START = re.compile(r"[0-9a-f]+:", re.IGNORECASE)

_UUID = re.compile(r"(?:gpu-)?([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})", re.IGNORECASE)
_WORD = re.compile(rf"[^\s,;\[\]{QUOTES}]+")
# A comma between brackets belongs to a pattern, as in `*[A,H]100*`.
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,;\n])+")
_BARE_MODEL = re.compile(r"(?:[a-z]{1,2}|rtx ?a?)[0-9]{1,4}[a-z]?", re.IGNORECASE)

_USE_ADDRESS = "write the GPU's PCI address, which `gpu-dra devices` shows"
_MISTAKES = {
    r"[0-9]{3,5}": 'is not a whole product name; write a pattern such as "*4090*"',
    r"(gpu ?|cuda:|#)?[0-9]{1,2}(( *(-|\.\.) *| +)[0-9]{1,2})*|\[[0-9, -]+\]": (
        f"selects by index, which can change with a reboot or a rebind; {_USE_ADDRESS}"
    ),
    r"gpu[-_](vfio-.*|[0-9]{1,3}(-mig-.*| .*|-[0-9]{1,3})?|[*?[].*)": (
        f"is a device name, which depends on the GPU's minor number and role; {_USE_ADDRESS}"
    ),
    r"/dev/.*|nvidia[0-9]{1,3}": (
        f"is a device file, whose number can change with a reboot or a rebind; {_USE_ADDRESS}"
    ),
    r"mig-.*|[1-8]g\.[0-9]+gb.*": (
        f"is a MIG device or profile, but a role applies to a whole GPU; {_USE_ADDRESS}"
    ),
    r"gpu-.*|[0-9a-f]{8}(-.*|[*.]*)": (
        "is not a whole UUID; write all 32 digits, as `gpu-dra devices -o json` shows them"
    ),
    r"[0-9a-f]+:.*|pci[:@_].*|.*[0-9a-f]{2}:[0-9a-f]{2}\.[0-7].*": (
        "is not a PCI address; write one such as 0000:4a:00.0, or a [list]"
    ),
    r".*gpu-[0-9a-f]{8}-.*": "has other text around a UUID; write the UUID alone",
    r"nvidia\.com/.*": f'is a resource name; {_USE_ADDRESS}, or "*" for every GPU',
    rf"none|void|[\s,;{QUOTES}]+|\[ *\]": "selects no GPU; remove it",
    r"(\^|\.\*).*|.*\$|[^\[]*\|.*": (
        'is a regular expression; write a pattern such as "*H100*", or a [list] of them'
    ),
}
"""Forms that no product name has, and what to say about each. The first that fits applies."""


def parse_uuid(text: str) -> str | None:
    """Return a UUID's 32 digits, with or without `GPU-`, or None if the text is not one."""
    match = _UUID.fullmatch(text)
    return match[1].lower().replace("-", "") if match else None


def split_selectors(value: str) -> list[str]:
    """Commas separate selectors. So do spaces, but only between addresses and UUIDs."""
    value = plain_characters(value)
    words = _WORD.findall(value)
    if all(map(_names_one_gpu, words)):
        return words
    items = (item.strip().strip(QUOTES).strip() for item in _ITEM.findall(value))
    # `all` is what NVIDIA_VISIBLE_DEVICES and NVIDIA's configuration files call every GPU.
    return ["*" if item.lower() == "all" else item for item in items if item]


def find_mistake(selector: str) -> str | None:
    """Say why a selector matches no GPU on any node, and what to write; None if it may match."""
    if _names_one_gpu(selector):
        return None
    for form, explanation in _MISTAKES.items():
        if re.fullmatch(form, selector, re.IGNORECASE):
            return f"{selector!r} {explanation}"
    return None


def find_warning(selector: str) -> str | None:
    """Warn of a bare model such as `H100`. It is no error: a few products have such a name."""
    if _BARE_MODEL.fullmatch(selector):
        return f'{selector!r} must be the whole product name; to match a part, write "*{selector}*"'
    return None


def _names_one_gpu(text: str) -> bool:
    return bool(parse_address(text) or parse_uuid(text))
