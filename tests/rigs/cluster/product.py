"""Building the repository's Dockerfile with buildah, on a base made from Debian's packages."""

import time
from pathlib import Path

from .layout import PRODUCT_IMAGE, REPOSITORY
from .packages import debian_mirror
from .shell import say, sh
from .tools import cached, locked_cache

BASE_IMAGE = "localhost/base:local"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"  # lets pip trust what the machine trusts


def build_product(archive: Path) -> None:
    """Layers stay in the cache, so only the first build installs the dependencies."""
    began = time.monotonic()
    with locked_cache():
        store = cached("builder", install_base)
        buildah(store, "build", "--layers", "--isolation=chroot", "--pull-never",
                f"--build-arg=BASE={BASE_IMAGE}", "--build-arg=TOOLKIT_IMAGE=no-toolkit",
                f"--volume={CERTIFICATES}:{CERTIFICATES}:ro",
                f"--tag={PRODUCT_IMAGE}", REPOSITORY)  # fmt: skip
        buildah(store, "push", PRODUCT_IMAGE, f"docker-archive:{archive}:{PRODUCT_IMAGE}")
    say(f"built {PRODUCT_IMAGE} in {time.monotonic() - began:.0f} s")


def install_base(store: Path) -> None:
    store.mkdir()
    files = store / "base.tar"
    sh("unshare", "--mount", "mmdebstrap", "--variant=minbase",
       "--include=python3,python3-venv,ca-certificates",
       "bookworm", files, debian_mirror())  # fmt: skip
    container = buildah(store, "from", "scratch").strip()
    buildah(store, "add", container, files, "/")
    buildah(store, "config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", container)
    buildah(store, "commit", "--rm", container, BASE_IMAGE)
    files.unlink()


def buildah(store: Path, *args: object) -> str:
    """`unshare` keeps its mounts off the machine."""
    roots = f"--root={store}/layers", f"--runroot={store}/run"
    return sh("unshare", "--mount", "buildah", *roots, *args)
