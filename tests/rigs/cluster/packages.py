"""Fetching packages into a directory of their own. Nothing is installed on the machine."""

import shutil
from pathlib import Path

from .layout import CACHE
from .shell import Failure, sh, write

DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def from_conda(prefix: Path, packages: list[str]) -> None:
    sh("micromamba", "create", "--yes", "--quiet", "--root-prefix", CACHE / "mamba",
       "--prefix", prefix, "--channel", "conda-forge", *packages)  # fmt: skip


def debian_mirror() -> str:
    mirrors = sh("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise Failure("apt knows no Debian mirror; run `apt-get update` first")
    return mirrors[0]


def from_debian(prefix: Path, suite: str, packages: list[str], component: str = "main") -> None:
    """Unpack packages of another Debian suite, leaving the system's apt state alone."""
    work = prefix / "apt"
    (work / "lists/partial").mkdir(parents=True)
    source = f"deb [signed-by={DEBIAN_KEYRING}] {debian_mirror()} {suite} {component}\n"
    write(work / "sources.list", source)
    apt = [
        "apt-get",
        f"-oDir::Etc::SourceList={work}/sources.list",
        f"-oDir::Etc::SourceParts={work}/none",
        f"-oDir::State::Lists={work}/lists",
        "-oDir::State::status=/dev/null",
        f"-oDir::Cache={work}",
    ]
    sh(*apt, "update", "--error-on=any")
    sh(*apt, "download", *packages, cwd=work)
    for package in work.glob("*.deb"):
        sh("dpkg-deb", "--extract", package, prefix)
    shutil.rmtree(work)
