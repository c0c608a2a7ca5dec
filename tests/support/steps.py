"""Lists each step by which a forked daemon changes something, and kills it at the one asked for.

A step is the moment before a file or folder is renamed, made or deleted, and the moments before and
after a program or an NVML call is started. The product knows nothing of this.
"""

import os
import re
import signal
import sys
import threading
from os.path import dirname

VARIABLE = "GPU_DRA_TEST_STEPS"

_READING_CALLS = ("checkup", "describe", "mig_layout", "watch", "confine", "open")
_OF_NO_CLAIM = re.compile(r"\.sock$|/\.[\w.-]+$|/bookmarks|ldconfig|^(start|leave) cat |--list$")


class Steps:
    def __init__(self, sandbox):
        """Takes effect when the daemon next starts."""
        self._folder = sandbox.log_file.with_name("steps")
        self._folder.mkdir()
        self.kill_at(0)
        sandbox.environment[VARIABLE] = str(self._folder)

    def kill_at(self, nth):
        """Counting from now, and from 1. With 0 it only counts."""
        (self._folder / "fatal").write_text("")
        (self._folder / "log").write_text("")
        (self._folder / "fatal").write_text(str(nth))

    def taken(self):
        return (self._folder / "log").read_text().splitlines()


def watch(folder):
    """Runs in the daemon's process."""
    from plugin.host.nvml.connection import Worker

    log = os.open(f"{folder}/log", os.O_RDWR | os.O_APPEND)
    fatal = os.open(f"{folder}/fatal", os.O_RDONLY)
    lock, thread = threading.Lock(), threading.local()
    send_request, start_thread = Worker.send, threading.Thread.start

    def step(what):
        if _OF_NO_CLAIM.search(what):
            return
        with lock:
            os.write(log, f"{what}\n".encode())
            if os.pread(log, 1 << 20, 0).count(b"\n") == int(os.pread(fatal, 16, 0) or 0):
                os.kill(os.getpid(), signal.SIGKILL)

    def starting(what):
        step(f"start {what}")
        thread.child = what

    def hook(event, arguments):
        match event, *arguments:
            case "os.rename", _, target, *_:
                step(f"write {target}")
            case "os.mkdir", path, *_ if not os.path.exists(path) and os.path.exists(dirname(path)):
                step(f"make {path}")
            case "os.remove" | "os.rmdir", path, parent if _is_state(path, parent):
                step(f"delete {path}")
            case "subprocess.Popen", _, argv, *_ if "plugin.host.nvml.worker" not in argv:
                starting(" ".join(map(str, argv)))

    def start_reaper(self):
        """Each child gets a thread that waits for it."""
        if child := vars(thread).pop("child", None):
            step(f"leave {child}")
        start_thread(self)

    def send(self, call, address, arguments):
        changes = call not in _READING_CALLS and any(v is not None for v in arguments.values())
        what = " ".join(arguments.get("argv", ["NVML", call]))
        if changes:
            step(f"start {what}")
        send_request(self, call, address, arguments)
        if changes:
            # The worker ends with the daemon. This gives its change the time to land first.
            self._answers.put(self._answers.get())
            step(f"leave {what}")

    Worker.send, threading.Thread.start = send, start_reaper
    sys.addaudithook(hook)


def _is_state(path, parent):
    """Not what is gone already, nor one of the many links to the driver's files."""
    parent = None if parent == -1 else parent
    try:
        os.readlink(path, dir_fd=parent)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
