"""Checks, from its configuration files, that the container runtime will read our CDI specs."""

import re
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from posixpath import dirname, join, normpath, split
from typing import Any

from cdi.root import Root
from plugin.doctor.finding import Finding

_CHECK = "CDI"
_USUAL_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_FIRST_WITH_CDI = {"containerd": (1, 7), "cri-o": (1, 27)}
_FILES = {
    "containerd": (
        "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
        "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
        "/etc/k0s/containerd.toml",
        "/var/snap/microk8s/current/args/containerd.toml",
        "/etc/containerd/config.toml",
    ),
    "cri-o": ("/etc/crio/crio.conf", "/etc/crio/crio.conf.d/*"),
}


def check_cdi(host: Root, cdi_root: str, runtime: str | None) -> Finding:
    """Check the runtime. `runtime` is the Node's value if known, such as `containerd://2.0.1`."""
    name, _, version = (runtime or "").partition("://")
    name = name or next((n for n, files in _FILES.items() if any(map(host.exists, files))), "")
    if name not in _FILES:
        return Finding(
            _CHECK, "warn", f"cannot tell for {name or 'this runtime'}; check that it has CDI on"
        )
    files = _FILES[name]
    if name == "containerd":
        files = tuple(filter(host.exists, files))[:1]
    try:
        settings = dict(entry for pattern in files for entry in _settings(host, pattern))
        folders = _paths(settings, "cdi_spec_dirs", _USUAL_FOLDERS)
    except (ValueError, RecursionError) as error:
        return Finding(
            _CHECK, "warn", f"cannot read the configuration of {name}: {error}; check it"
        )

    release = tuple(map(int, re.findall(r"\d{1,9}", version)[:2]))
    by_default = name == "cri-o" or release >= (2,) or settings.get("version") == 3
    where = files[0] if files else "its configuration, which is in no usual place,"
    if release and release < _FIRST_WITH_CDI[name]:
        return Finding(_CHECK, "fail", f"{name} {version} is too old for CDI; upgrade it")
    if not settings.get("enable_cdi", by_default):
        remedy = f"set enable_cdi = true in {where} and restart it"
        if "enable_cdi" in settings or (release and files):
            return Finding(_CHECK, "fail", f"{name} has CDI off; {remedy}")
        return Finding(_CHECK, "warn", f"{name} before 2.0 has CDI off by default; {remedy}")
    if _canonical(cdi_root, host) not in {_canonical(folder, host) for folder in folders}:
        verb = "reads" if files else "by default reads"
        message = f"{name} {verb} {', '.join(folders)}, not {cdi_root}; set --cdi-root"
        return Finding(_CHECK, "fail" if files else "warn", message)
    return Finding(_CHECK, "ok", f"{name} reads specs in {cdi_root}")


def _settings(host: Root, pattern: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The keys of every table, whatever its name, from the files and from their imports."""
    folder, name = split(pattern)
    for path in (join(folder, n) for n in host.listdir(folder) if fnmatchcase(n, name)):
        document = tomllib.loads(host.read(path).decode())
        yield from _leaves(document)
        if not depth:
            continue
        for imported in _paths(document, "imports", ()):
            yield from _settings(host, join(dirname(path), imported), depth - 1)


def _paths(table: dict[str, Any], key: str, default: tuple[str, ...]) -> tuple[str, ...]:
    paths = table.get(key, list(default))
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise ValueError(f"{key} is not a list of paths")
    return tuple(paths)


def _leaves(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        else:
            yield key, value


def _canonical(folder: str, host: Root) -> str:
    return re.sub("^/var/run/", "/run/", normpath(folder).removeprefix(host.view.rstrip("/")))
