"""Finds the files of an NVIDIA driver under its root."""

import os
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from posixpath import basename, dirname

from cdi.root import Root

NVML = "libnvidia-ml.so.1"
MULTIARCH_DIR = f"/usr/lib/{platform.machine()}-linux-gnu"

_LIBRARY_DIRS = (
    "/usr/lib64",
    MULTIARCH_DIR,
    f"{MULTIARCH_DIR}/nvidia/current",  # Debian
    "/lib64",
    MULTIARCH_DIR.removeprefix("/usr"),
    "/usr/lib",
    "/usr/local/lib",
    "/usr/local/glibc/usr/lib",  # Talos
    "/usr/lib/nvidia/tesla",  # Bottlerocket
    "/opt/nvidia/lib64",
    "/run/opengl-driver/lib",  # NixOS
    "/",
)
_PROGRAM_DIRS = (
    *(f"{prefix}/{folder}" for prefix in ("/usr/local", "/usr", "") for folder in ("bin", "sbin")),
    "/opt/bin",
    "/usr/lib/nvidia/current",  # Debian
    "/usr/libexec/nvidia/tesla/bin",  # Bottlerocket
    "/run/current-system/sw/bin",  # NixOS
)
_PROGRAMS = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
)
# Libraries that do not end in the driver's version.
_OWN_VERSION = ("libnvidia-egl-*.so.*", "libnvidia-nvvm70.so.*")
# Loaders look for these below /usr/share; Vulkan's and OpenCL's below /etc.
_CONFIG_DIRS = ("/etc", "/usr/local/share", "/usr/share", "/share", "")
_CONFIGS = (
    ("/usr/share", "glvnd/egl_vendor.d", "*_nvidia.json"),
    ("/usr/share", "egl/egl_external_platform.d", "*_nvidia_*.json"),
    ("/usr/share", "nvidia", "nvoptix.bin"),
    ("/usr/share", "X11/xorg.conf.d", "*nvidia*.conf"),
    ("/etc", "vulkan/icd.d", "nvidia_*.json"),
    ("/etc", "vulkan/implicit_layer.d", "nvidia_layers.json"),
    ("/etc", "OpenCL/vendors", "nvidia.icd"),
)
_ELF_32_BIT = b"\x7fELF\x01"


@dataclass(frozen=True)
class Library:
    """One shared library of the driver."""

    path: str
    aliases: tuple[str, ...]
    """The names of the links to it, its SONAME among them."""

    @property
    def name(self) -> str:
        return basename(self.path)


@dataclass(frozen=True)
class DriverFiles:
    """The files of one driver installation, as a scan of its root found them."""

    root: Root
    version: str
    nvml: str
    libraries: tuple[Library, ...]
    others: dict[str, str]
    """Programs, firmware and configuration: each path in the container, to its path in the root."""
    folders: tuple[str, ...]
    """The folders that were searched: a change to the driver changes one of them."""


def library_dirs(root: Root, extra: Sequence[str]) -> list[str]:
    """Return the folders to search for libraries, best first."""
    cache = root.read("/etc/ld.so.cache")
    cached = re.findall(rb"\0(/[^\0]*)/" + re.escape(NVML.encode()) + rb"(?=\0)", cache)
    return list(dict.fromkeys([*extra, *_LIBRARY_DIRS, *map(os.fsdecode, cached)]))


def scan_driver(root: Root, extra_dirs: Sequence[str] = ()) -> DriverFiles | None:
    """The driver under `root`, or None if it has no NVML. Any other file may be missing."""
    search = _Search(root)
    dirs = library_dirs(root, extra_dirs)
    nvml = next((path for _, path in search.files(dirs, NVML) if search.is_64_bit(path)), None)
    if nvml is None:
        return None
    # The raw version, leading zeros and all, is the suffix of nearly every library.
    version = basename(nvml).partition(".so.")[2]
    home = dirname(nvml)
    dirs = [home, *dirs]

    others: dict[str, str] = {}
    for target, path in _other_files(search, home, version):
        others.setdefault(target, path)
    libraries = _libraries(search, [*dirs, *(f"{folder}/vdpau" for folder in dirs)], version)
    return DriverFiles(root, version, nvml, libraries, others, tuple(search.listings))


class _Search:
    """Finds files by pattern under a root, and caches the listing of each folder."""

    def __init__(self, root: Root) -> None:
        self.root = root
        self.listings: dict[str, list[str]] = {}

    def files(self, folders: Iterable[str], *patterns: str) -> Iterator[tuple[str, str]]:
        """Yield the name of each match, and the path that it resolves to."""
        for folder in folders:
            if (real := self.root.resolve(folder)) is None:
                continue
            if real not in self.listings:
                # Every driver file has one of these in its name, and /usr/lib is large.
                names = self.root.listdir(real)
                self.listings[real] = [name for name in names if re.search("nv|cuda|gsp", name)]
            for name in self.listings[real]:
                matches = any(fnmatchcase(name, pattern) for pattern in patterns)
                if matches and (path := self.root.resolve(f"{real}/{name}")):
                    yield name, path

    def is_64_bit(self, path: str) -> bool:
        return self.root.read(path, len(_ELF_32_BIT)) != _ELF_32_BIT


def _libraries(search: _Search, dirs: list[str], version: str) -> tuple[Library, ...]:
    # A driver that was copied without its links has only SONAMEs, such as libcuda.so.1.
    patterns = (f"lib*.so.{version}",) if "." in version else ("libcuda*", "libnv*")
    paths: dict[str, str] = {}
    aliases: dict[str, set[str]] = {}
    for name, path in search.files(dirs, "lib*.so*"):
        file = basename(path)
        ours = any(fnmatchcase(file, pattern) for pattern in (*patterns, *_OWN_VERSION))
        if ours and search.is_64_bit(path):
            paths.setdefault(file, path)
            aliases.setdefault(file, set()).update({name} - {file})
    return tuple(Library(paths[file], tuple(sorted(aliases[file]))) for file in sorted(paths))


def _other_files(search: _Search, home: str, version: str) -> Iterator[tuple[str, str]]:
    for name, path in search.files([f"{dirname(home)}/bin", *_PROGRAM_DIRS], *_PROGRAMS):
        yield f"/usr/bin/{name}", path

    for target, folder, pattern in _CONFIGS:
        folders = [f"{base}/{folder}" for base in (*_CONFIG_DIRS, f"{dirname(home)}/share")]
        for name, path in search.files(folders, pattern):
            yield f"{target}/{folder}/{name}", path

    release = platform.release()
    bases = [f"/lib/firmware/{sub}" for sub in (f"updates/{release}", "updates", release, "")]
    firmware = [f"{base}/nvidia/{version}" for base in (*bases, "/firmware")]
    for name, path in search.files(firmware, "gsp*.bin"):
        yield f"/lib/firmware/nvidia/{version}/{name}", path

    modules = [f"{base}/xorg/modules" for base in (home, "/usr/lib", "/usr/lib64")]
    xorg = [f"{base}/{kind}" for base in modules for kind in ("drivers", "extensions")]
    patterns = ("nvidia_drv.so", "libglxserver_nvidia.so*")
    for folder in (f"{home}/nvidia/xorg", *xorg):
        for name, path in search.files([folder], *patterns):
            yield f"{folder}/{name}", path
