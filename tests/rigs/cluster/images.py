"""The preloaded container images, written as one-layer Docker archives."""

import contextlib
import hashlib
import io
import json
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .layout import BUSYBOX_IMAGE, DEBIAN_IMAGE, PAUSE_IMAGE, REDHAT_IMAGE
from .shell import sh, write

PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def write_pause(archive: Path, catatonit: Path) -> None:
    with image(archive, PAUSE_IMAGE, ["catatonit", "-P"], ["PATH=/bin"]) as root:
        copy(root / "bin", catatonit)


def write_busybox(archive: Path, busybox: Path) -> None:
    with image(archive, BUSYBOX_IMAGE, ["sh"], ["PATH=/bin"]) as root:
        add_busybox(root / "bin", busybox)


def write_debian(archive: Path, busybox: Path, glibc: Path) -> None:
    """Its loader searches /usr/lib/x86_64-linux-gnu, and not /usr/lib64."""
    libraries = "usr/lib/x86_64-linux-gnu"
    with image(archive, DEBIAN_IMAGE, ["sh"], [PATH]) as root:
        copy(root / libraries, *(glibc / libraries).glob("*.so.*"))
        copy(root / "usr/lib64", *(glibc / "usr/lib64").iterdir())
        copy(root / "etc", glibc / "etc/ld.so.conf")
        copy(root / "etc/ld.so.conf.d", *(glibc / "etc/ld.so.conf.d").iterdir())
        finish_distribution(root, busybox, glibc / "usr/sbin/ldconfig")


def write_redhat(archive: Path, busybox: Path, glibc: Path) -> None:
    """Its loader searches only /lib64 and /usr/lib64."""
    with image(archive, REDHAT_IMAGE, ["sh"], [PATH, "LD_LIBRARY_PATH=/opt/app/lib"]) as root:
        copy(root / "usr/lib64", *(glibc / "lib64").glob("*.so.*"))
        write(root / "etc/ld.so.conf", "include ld.so.conf.d/*.conf\n")
        (root / "etc/ld.so.conf.d").mkdir()
        finish_distribution(root, busybox, glibc / "sbin/ldconfig")


def finish_distribution(root: Path, busybox: Path, ldconfig: Path) -> None:
    """Add the programs, merge /usr, and list the image's own libraries in ld.so.cache."""
    add_busybox(root / "usr/bin", busybox)
    copy(root / "usr/sbin", ldconfig)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(exist_ok=True)
        (root / name).symlink_to(f"usr/{name}")
    sh(ldconfig, "-r", root)


def add_busybox(directory: Path, busybox: Path) -> None:
    copy(directory, busybox)
    for applet in set(sh(busybox, "--list").split()) - {"busybox"}:
        (directory / applet).symlink_to("busybox")


def copy(directory: Path, *files: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, directory, follow_symlinks=False)


@contextlib.contextmanager
def image(archive: Path, tag: str, command: list[str], environment: list[str]) -> Iterator[Path]:
    """Yield a root directory to fill, then write it as an image."""
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        root = Path(scratch)
        (root / "tmp").mkdir()
        yield root
        layer = pack(root)
    digest = hashlib.sha256(layer).hexdigest()
    config = {
        "architecture": sh("dpkg", "--print-architecture").strip(),
        "os": "linux",
        "config": {"Env": environment, "Cmd": command},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
    with tarfile.open(archive, "w") as tar:
        for name, data in {
            "layer.tar": layer,
            "config.json": json.dumps(config).encode(),
            "manifest.json": json.dumps(manifest).encode(),
        }.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))


def pack(root: Path) -> bytes:
    """A layer whose owners and modes do not depend on who built it, or with what umask."""

    def normalise(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid = entry.gid = entry.mtime = 0
        entry.uname = entry.gname = "root"
        entry.mode = 0o1777 if entry.name == "tmp" else 0o755 if entry.mode & 0o100 else 0o644
        return entry

    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for path in sorted(root.iterdir()):
            tar.add(path, path.name, filter=normalise)
    return layer.getvalue()
