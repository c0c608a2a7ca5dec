"""Chooses the nvidia-cdi-hook that runtimes run on the host, and finds which subcommands it has."""

import logging
from collections.abc import Collection
from pathlib import Path

from cdi.files import ensure_content
from cdi.nvidia import NEWER_HOOKS, NEWEST_HOOKS
from cdi.root import Root

log = logging.getLogger(__name__)

_IN_IMAGE = Path("/usr/bin/nvidia-cdi-hook")
USUAL_HOOKS = ("/usr/local/nvidia/toolkit/nvidia-cdi-hook", str(_IN_IMAGE))


def export_hook(data_dir: Path, source: Path = _IN_IMAGE) -> str:
    """Copy the image's hook to the host, and return its path there; empty if there is none."""
    target = data_dir / source.name
    try:
        ensure_content(target, source.read_bytes(), mode=0o755)
    except OSError as error:
        if source.exists():
            log.warning("cannot copy %s to %s: %s", source, data_dir, error.strerror)
        return ""
    return str(target)


def choose_hook(host: Root, given: str, spare: str) -> tuple[str | None, Collection[str]]:
    """The hook's path on the host, and the subcommands that it lacks.

    `spare` is from `export_hook`. With no mount of the host, `host` may be our own container: then
    a given path cannot be checked, and a hook in /usr/bin is surely there only as our copy.
    """
    sees_host = host.view != "/"
    if spare and given == str(_IN_IMAGE) and not sees_host:
        return spare, _lacking(Root("/", "/"), spare)
    if given and (host.exists(given) or not sees_host):
        return given, _lacking(host, given)
    if given:
        log.warning("%s does not exist on the host, so it is not used as the CDI hook", given)
    usual = USUAL_HOOKS if sees_host or not spare else USUAL_HOOKS[:1]
    if path := next(filter(host.exists, usual), None):
        return host.on_host(path), _lacking(host, path)
    if spare:
        return spare, _lacking(Root("/", "/"), spare)
    return None, ()


def _lacking(root: Root, path: str) -> Collection[str]:
    """Return the subcommands whose names are missing from the hook's binary.

    The GPU Operator installs a wrapper script, and keeps the binary beside it as `.real`.
    """
    for candidate in (path, f"{path}.real"):
        if (program := root.read(candidate)).startswith(b"\x7fELF"):
            return [name for name in NEWER_HOOKS + NEWEST_HOOKS if name.encode() not in program]
    return NEWEST_HOOKS
