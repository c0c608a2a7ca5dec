"""Reads a directory tree, such as the host's `/`, that is mounted at another path for us."""

import errno
import os
from dataclasses import dataclass

_MAX_LINKS = 40


@dataclass(frozen=True)
class Root:
    """A directory tree that the container runtime and this process see at different paths.

    Methods take and return paths inside the tree, such as `/usr/lib64`.
    """

    host: str
    """Where the container runtime finds the tree. Only this may appear in a spec."""
    view: str
    """Where we find it. All searching happens here."""

    def on_host(self, path: str) -> str:
        return self.host.rstrip("/") + path

    def in_view(self, path: str) -> str:
        return self.view.rstrip("/") + path

    def resolve(self, path: str) -> str | None:
        """Follow links as if the tree were `/`. None if nothing is there.

        The kernel would follow an absolute link into our own container's files instead.
        """
        if "\0" in path:  # It may come from a file's content.
            return None
        resolved, links = "", 0
        pending = path.split("/")[::-1]
        while pending:
            part = pending.pop()
            if part == "..":
                resolved = resolved.rpartition("/")[0]
            elif part not in ("", "."):
                try:
                    target = os.readlink(self.in_view(f"{resolved}/{part}"))
                except OSError as error:
                    if error.errno != errno.EINVAL:  # EINVAL: it exists and is no link.
                        return None
                    resolved = f"{resolved}/{part}"
                    continue
                if (links := links + 1) > _MAX_LINKS:
                    return None
                if target.startswith("/"):
                    resolved = ""
                pending += target.split("/")[::-1]
        return resolved or "/"

    def exists(self, path: str) -> bool:
        return self.resolve(path) is not None

    def listdir(self, path: str) -> list[str]:
        """Sorted names; none if the folder cannot be read."""
        resolved = self.resolve(path)
        try:
            return sorted(os.listdir(self.in_view(resolved))) if resolved else []
        except OSError:
            return []

    def read(self, path: str, limit: int = -1) -> bytes:
        """A file's content; empty if it cannot be read."""
        if (resolved := self.resolve(path)) is None:
            return b""
        try:
            with open(self.in_view(resolved), "rb") as file:
                return file.read(limit)
        except OSError:
            return b""

    def below(self, path: str) -> "Root | None":
        """The subtree at `path`, if there is one."""
        resolved = self.resolve(path)
        if resolved is None:
            return None
        return self if resolved == "/" else Root(self.on_host(path), self.in_view(resolved))
