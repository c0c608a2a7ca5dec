"""The entry points of the installed commands. A command's module is imported only when it runs."""

import importlib
import os
import sys

from plugin.cli.parsing import UsageError
from plugin.model.errors import PluginError

COMMANDS = {
    "serve": "serve this node's GPUs to the kubelet",
    "devices": "list the GPUs, and why any is not on offer",
    "claims": "list the prepared claims, and what unprepare will restore",
    "doctor": "check all that GPUs need on this node",
    "health": "`health clear` puts withdrawn GPUs back on offer",
    "validate": "check configuration files and manifests, offline",
    "demo": "show the daemon at work on a simulated node",
    "webhook": "reject bad configuration in claims when they are applied",
}


def gpu_dra() -> int:
    command, *argv = sys.argv[1:] or ["--help"]
    if command in COMMANDS:
        return _run(command, f"gpu-dra {command}", argv)
    if command in ("-h", "--help", "help"):
        print("usage: gpu-dra COMMAND [flags]\n")
        print(*(f"  {name:10}{summary}" for name, summary in COMMANDS.items()), sep="\n")
        return 0
    if command == "--version":
        return _version()
    print(f"gpu-dra: no command {command!r}; use one of {', '.join(COMMANDS)}", file=sys.stderr)
    return 2


def gpu_kubelet_plugin() -> int:
    return _drop_in("serve", "gpu-kubelet-plugin")


def nvidia_device_plugin() -> int:
    return _drop_in("device_plugin", "nvidia-device-plugin")


def _drop_in(command: str, prog: str) -> int:
    return _version() if sys.argv[1:] == ["--version"] else _run(command, prog, sys.argv[1:])


def _version() -> int:
    from importlib.metadata import version

    print("gpu-dra", version("gpu-dra"))
    return 0


def _run(command: str, prog: str, argv: list[str]) -> int:
    try:
        status = int(importlib.import_module(f"plugin.cli.{command}").run(prog, argv))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As in `| head`. Python would flush, and complain, once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, PluginError) as error:
        print(f"{prog}: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
