"""Bringing a cluster up and taking it down."""

import argparse
import os
import shutil
import signal
import subprocess
import time

from .cgroups import create_cgroups, remove_cgroups
from .configuration import command_lines, write_admission_config, write_node_config
from .credentials import write_credentials
from .layout import CACHE, CGROUP, PRIVATE_DIRS, REPOSITORY, SELF, SETTINGS, STATE, settings
from .namespaces import create_namespaces
from .processes import end, live_pid
from .product import build_product
from .shell import Failure, say, wait_for, write
from .tools import install, link_tools


def up(args: argparse.Namespace) -> None:
    for path in (STATE, CACHE, REPOSITORY):
        if hidden := next((d for d in PRIVATE_DIRS if path.is_relative_to(d)), None):
            raise Failure(f"{path} must not be under {hidden}, which the cluster replaces")
    if live_pid("launcher"):
        raise Failure(f"a cluster already runs in {STATE}; run `down` or set CLUSTER_STATE")
    down()
    tools = install(args.kubernetes, args.debian_suite)

    began = time.monotonic()
    STATE.mkdir(mode=0o700, parents=True, exist_ok=True)
    config = {
        "cgroup": CGROUP,
        "control_plane_only": args.control_plane_only,
        "commands": command_lines(args),
        "images": [
            str(image) for group in ("debian", "glibc") for image in tools[group].glob("*.tar")
        ],
        "debian_driver": str(tools["driver"]),
        "outside": {kind: os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid")},
    }
    product = STATE / "product.tar"
    if args.build_image:
        config["images"].append(str(product))
    write(SETTINGS, config)
    try:
        if args.build_image:
            build_product(product)
        link_tools(tools)
        write_credentials()
        write_admission_config()
        if not args.control_plane_only:
            write_node_config(tools)
            create_cgroups()
        create_namespaces()
        if subprocess.run([*SELF, "run", *SELF, "_boot"]).returncode:
            raise Failure(f"the cluster did not start; its logs are in {STATE}/logs")
    except BaseException:
        halt()
        raise
    seconds = time.monotonic() - began
    say(f"Kubernetes {args.kubernetes} is up after {seconds:.0f} s; state in {STATE}")


def halt() -> None:
    """End every process of the cluster and remove its cgroups."""
    end("init", signal.SIGKILL, 60)  # the kernel then kills the rest of its PID namespace
    end("launcher", signal.SIGKILL, 10)
    wait_for(f"the cgroups named {CGROUP} to empty", remove_cgroups, 30)


def down() -> None:
    if not STATE.exists() or not any(STATE.iterdir()):
        return
    if not SETTINGS.exists() or settings().get("cgroup") != CGROUP:
        raise Failure(f"{STATE} holds files that are not a cluster's; choose another CLUSTER_STATE")
    halt()
    shutil.rmtree(STATE)
