"""Running programs and reporting failures."""

import shlex
import subprocess
import sys

EXIT_TIMEOUT = 124
EXIT_VM_ERROR = 125


class Failure(Exception):
    """A failure of this tool, as opposed to one of the command it runs."""


def say(message):
    print(f"vfio-vm: {message}", file=sys.stderr, flush=True)


def call(*argv, cwd=None):
    """Run a program quietly and return its output; show the output if it fails."""
    argv = [str(arg) for arg in argv]
    done = subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{shlex.join(argv)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def pipeline(script, *args, cwd=None):
    call("bash", "-euo", "pipefail", "-c", script, "bash", *args, cwd=cwd)
