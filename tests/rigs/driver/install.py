"""Fills the cache: Debian's driver packages, unpacked, and the stand-in, built."""

import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.rigs.driver.machine import LIBRARIES
from tests.rigs.kernel.shell import Failure, call

SOURCES = Path(__file__).with_name("module")
CACHE = Path(os.environ.get("REAL_NVML_CACHE") or Path.home() / ".cache/real-nvml").resolve()
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
COMMON = ("libnvidia-ml1", "libnvidia-cfg1", "libcuda1", "nvidia-smi", "nvidia-cuda-mps")
PACKAGES = {
    "trixie": (*COMMON, "nvidia-persistenced", "nvidia-modprobe"),
    "experimental": COMMON,
}


def install(suite: str) -> tuple[Path, Path]:
    """The driver root and the stand-in."""
    packages = _digest(" ".join(PACKAGES[suite]).encode())
    sources = _digest(b"".join(map(Path.read_bytes, sorted(SOURCES.iterdir()))))
    root = _cached(f"driver-{suite}-{packages}", lambda folder: _unpack_driver(folder, suite))
    return root, _cached(f"stand-in-{sources}", _build) / "stand-in.so"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _cached(name: str, fill: Callable[[Path], None]) -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / name).exists():
            print(f"driver rig: installing {name}", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory(dir=CACHE) as work:
                Path(work, name).mkdir()
                fill(Path(work, name))
                Path(work, name).rename(CACHE / name)
    return CACHE / name


def _build(folder: Path) -> None:
    flags = ("-O1", "-g", "-Wall", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-fvisibility=hidden")
    call("gcc", *flags, "-shared", "-fPIC", "-o", folder / "stand-in.so", *SOURCES.glob("*.c"))


def _unpack_driver(root: Path, suite: str) -> None:
    """Makes a tree laid out as a driver container's, leaving the system's apt state alone."""
    mirrors = call("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise Failure("apt knows no Debian mirror; run `apt-get update` first")
    work = root.with_name("apt")
    (work / "lists/partial").mkdir(parents=True)
    source = f"deb [signed-by={KEYRING}] {mirrors[0]} {suite} contrib non-free\n"
    (work / "sources.list").write_text(source)
    apt = [
        "apt-get",
        f"-oDir::Etc::SourceList={work}/sources.list",
        f"-oDir::Etc::SourceParts={work}/none",
        f"-oDir::State::Lists={work}/lists",
        "-oDir::State::status=/dev/null",
        f"-oDir::Cache={work}",
    ]
    call(*apt, "update", "--error-on=any")
    call(*apt, "download", *PACKAGES[suite], cwd=work)
    tree = work / "tree"
    for package in work.glob("*.deb"):
        call("dpkg-deb", "--extract", package, tree)

    # Debian keeps the driver in folders of its own, and links to them only when it installs it.
    shutil.copytree(tree / LIBRARIES / "nvidia/current", root / LIBRARIES, symlinks=True)
    for folder in ("usr/bin", "dev", "run"):
        (root / folder).mkdir()
    for program in (*tree.glob("usr/*bin/nvidia-*"), tree / "usr/lib/nvidia/current/nvidia-smi"):
        copy = Path(shutil.copyfile(program, root / "usr/bin" / program.name))
        copy.chmod(0o755)  # Without the set-user-ID bit that nvidia-modprobe comes with.
