"""Debian packages, fetched and unpacked without being installed."""

import re
import subprocess
import tarfile
from pathlib import Path

from .shell import Failure, call


class Packages:
    """Downloads from the configured apt sources, keeping the package lists private."""

    def __init__(self, work):
        self.work = work
        (work / "lists/partial").mkdir(parents=True)
        self.options = ["-o", f"Dir::State::Lists={work}/lists", "-o", f"Dir::Cache={work}"]
        call("apt-get", *self.options, "update")

    def field(self, name, field):
        record = call("apt-cache", *self.options, "show", "--no-all-versions", name)
        match = re.search(rf"^{field}: (.*)", record, re.M)
        if not match:
            raise Failure(f"apt offers no package {name}")
        return match[1]

    def download(self, name, version=None):
        spec = f"{name}={version}" if version else name
        call("apt-get", *self.options, "download", spec, cwd=self.work)
        return next(self.work.glob(f"{name}_*.deb"))

    def unpack(self, name, target):
        call("dpkg-deb", "-x", self.download(name), target)

    def pick(self, name, pattern, target):
        """Copy out of a package the files whose base names match, without their directories."""
        argv = ["dpkg-deb", "--fsys-tarfile", self.download(name)]
        with (
            subprocess.Popen(argv, stdout=subprocess.PIPE) as dpkg,
            tarfile.open(fileobj=dpkg.stdout, mode="r|") as tar,
        ):
            for member in tar:
                base = Path(member.name).name
                if member.isfile() and pattern.fullmatch(base):
                    (target / base).write_bytes(tar.extractfile(member).read())
