"""The cgroup that holds a cluster's pods."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .layout import CGROUP


def own_cgroups() -> Iterator[Path]:
    """This instance's cgroup in each mounted hierarchy."""
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, target, kind = line.split()[:3]
        if kind in ("cgroup", "cgroup2") and target.startswith("/sys/fs/cgroup"):
            yield Path(target, CGROUP)


def create_cgroups() -> None:
    for group in own_cgroups():
        group.mkdir(exist_ok=True)
        if (group / "cpuset.effective_cpus").exists():  # a new v1 cpuset starts out empty
            for name in ("cpuset.cpus", "cpuset.mems"):
                (group / name).write_text((group.parent / name).read_text())


def remove_cgroups() -> bool:
    for group in own_cgroups():
        for directory, _, _ in os.walk(group, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(directory)
    return not any(group.exists() for group in own_cgroups())
