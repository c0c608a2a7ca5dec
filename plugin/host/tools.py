"""Runs the driver's own programs with the driver's libraries, and with no shell or chroot."""

import os
import shutil
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from cdi.driver_files import DriverFiles
from plugin.host.children import run_child
from plugin.model.errors import PluginError
from plugin.runtime.timing import Deadline


class Tools:
    """Runs driver programs, such as nvidia-smi, through a folder of links to the driver's files.

    The driver's own folders cannot go on the library path, as they also hold another libc.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._linked: DriverFiles | None = None

    def program(self, files: DriverFiles, name: str) -> str:
        if (path := files.others.get(f"/usr/bin/{name}")) is None:
            raise PluginError(f"the driver at {files.root.host} has no {name}; install it")
        return files.root.in_view(path)

    def environment(self, files: DriverFiles) -> dict[str, str]:
        with self._lock:
            if files != self._linked or not self._folder.is_dir():
                try:
                    self._link(files)
                except OSError as error:
                    message = f"cannot write {self._folder}: {error.strerror}; check the disk"
                    raise PluginError(message) from error
        path = f"{self._folder}:{os.environ.get('PATH', os.defpath)}"
        return {"LD_LIBRARY_PATH": str(self._folder), "PATH": path}

    def run(
        self,
        files: DriverFiles,
        argv: Sequence[str],
        deadline: Deadline,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
    ) -> str:
        command = [self.program(files, argv[0]), *argv[1:]]
        env = self.environment(files) | dict(env or {})
        return run_child(f"`{' '.join(argv)}`", command, deadline, stdin=stdin, env=env)

    def _link(self, files: DriverFiles) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        links = {name: lib.path for lib in files.libraries for name in (lib.name, *lib.aliases)}
        programs = (item for item in files.others.items() if item[0].startswith("/usr/bin/"))
        links |= {os.path.basename(name): path for name, path in programs}
        for name, path in links.items():
            (self._folder / name).symlink_to(files.root.in_view(path))
        self._linked = files
