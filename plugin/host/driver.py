"""Follows the NVIDIA driver as it arrives, is replaced and goes away."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from posixpath import dirname

from cdi.driver_files import NVML, DriverFiles, library_dirs, scan_driver
from cdi.nvidia import SOCKETS, driver_edits, shared_edits
from cdi.root import Root
from cdi.spec import Edits
from plugin.host.hook import USUAL_HOOKS, choose_hook
from plugin.host.sysfs import Sysfs

AUTO = "auto"
_USUAL_ROOTS = ("/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia")
_PERSISTENCED = "/run/nvidia-persistenced"

Stamp = tuple[int, int, int] | None


def stamp(path: str) -> Stamp:
    """Return a value that changes when a file, or a folder's list of entries, is changed."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_ctime_ns


@dataclass(frozen=True)
class DriverSettings:
    """The settings that say where to find the driver and the CDI hook."""

    root: str
    """As the host sees it, or AUTO."""
    mount: str
    """Where our container has that root mounted, if it does."""
    dev_root: str = ""
    library_dirs: tuple[str, ...] = ()
    hook: str = ""
    spare_hook: str = ""
    """The host path of our image's copy of the hook, used if the host has no other."""
    disabled_hooks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Driver:
    """An installed NVIDIA driver: its files, and the CDI edits that containers need for it."""

    files: DriverFiles
    dev_root: Root
    edits: Edits
    nvml_stamp: Stamp
    shared: Edits = field(default_factory=Edits)
    link_hook: str | None = None
    """The hook that may make links in a container."""
    has_hook: bool = False

    @property
    def nvml_library(self) -> str:
        return self.files.root.in_view(self.files.nvml)


@dataclass(frozen=True)
class _Scan:
    """The result of the last scan for the driver, and what shows whether it is out of date."""

    driver: Driver | None = None
    paths: tuple[str, ...] = ()
    stamps: list[Stamp] = field(default_factory=list)
    basis: object = None
    """The settings and the kernel module's version at the time of the scan."""


class DriverFinder:
    """Finds the installed driver, and scans again when its files or the settings change."""

    def __init__(self, settings: DriverSettings, host: Root, sysfs: Sysfs) -> None:
        self._settings = settings
        self._host = host
        self._sysfs = sysfs
        self._mount_may_be_stale = False
        self._last = _Scan()

    def configure(self, settings: DriverSettings) -> None:
        self._settings = settings

    def current(self) -> Driver | None:
        """The driver as it is now. Its files are scanned again only after they have changed."""
        last = self._last
        # Stamps come before the scan. If that finds other paths to watch, they differ next time
        # and cause another scan, which catches whatever an installer wrote during this one.
        stamps = list(map(stamp, last.paths))
        basis = (self._settings, self._sysfs.module_version())
        driver, paths = last.driver, last.paths
        if driver is None or (stamps, basis) != (last.stamps, last.basis):
            driver = self._find()
            paths = self._paths(driver) if driver else ()
        if driver and (shared := shared_edits(driver.files.root, driver.dev_root)) != driver.shared:
            driver = replace(driver, shared=shared)
        self._last = _Scan(driver, paths, stamps, basis)
        return driver

    def is_unchanged(self, driver: Driver | None) -> bool:
        """Whether `driver` is still current. This is quick, and safe to call during `current`."""
        last = self._last
        return (
            bool(driver) and driver == last.driver and list(map(stamp, last.paths)) == last.stamps
        )

    def persistenced_folder(self) -> str:
        """Where nvidia-persistenced has its socket, or would have, as we see it."""
        if (driver := self._last.driver) is None:
            return ""
        root = driver.files.root
        found = root.resolve(_PERSISTENCED) or root.resolve(f"/var{_PERSISTENCED}")
        return root.in_view(found or _PERSISTENCED)

    def watched_paths(self) -> list[str]:
        """Return the paths at which a change means that the driver has come or gone."""
        if driver := self._last.driver:
            return [driver.nvml_library]
        return [self._host.in_view(root) for root in self._roots()]

    def where_searched(self) -> str:
        roots = ", ".join(f"{root.host} (seen at {root.view})" for root in self._candidates())
        folders = ", ".join(library_dirs(self._host, self._settings.library_dirs))
        return (
            f"no {NVML} under {roots or ', '.join(self._roots())} in {folders}; install the "
            "driver, or set --nvidia-driver-root or --driver-library-path"
        )

    def _paths(self, driver: Driver) -> tuple[str, ...]:
        """Return the paths to stamp: NVML, and each folder whose entries affect the result."""
        root = driver.files.root
        sockets = (f"{prefix}{dirname(path)}" for prefix in ("", "/var") for path in SOCKETS)
        others = (f"{other}/usr" for other in self._roots())
        hooks = filter(None, (self._settings.hook, *USUAL_HOOKS))
        paths = (
            driver.nvml_library,
            driver.dev_root.in_view("/dev"),
            *map(root.in_view, ("/dev", *driver.files.folders, *sockets)),
            *map(self._host.in_view, (*map(dirname, hooks), *others)),
        )
        return tuple(dict.fromkeys(paths))

    def _roots(self) -> tuple[str, ...]:
        return _USUAL_ROOTS if self._settings.root == AUTO else (self._settings.root,)

    def _candidates(self) -> Iterator[Root]:
        settings = self._settings
        mounted = settings.root != AUTO and os.path.isdir(settings.mount)
        # A mount of the driver root itself stays pinned to the old tree when the driver is
        # replaced, so the way through the host's root comes first, if we have one.
        if self._host.view != "/" or not mounted:
            yield from filter(None, map(self._host.below, self._roots()))
        if mounted and not self._mount_may_be_stale:
            yield Root(settings.root, settings.mount)

    def _find(self) -> Driver | None:
        scans = (scan_driver(root, self._settings.library_dirs) for root in self._candidates())
        module = self._sysfs.module_version()
        # Libraries left over from another installation lose to those that fit the module.
        files = min(filter(None, scans), key=lambda files: files.version != module, default=None)
        if files is None:
            return None
        if files.root.view != self._settings.mount:
            self._mount_may_be_stale = True
        hook, left_out = self._hook()
        return Driver(
            files,
            self._dev_root(files.root),
            driver_edits(files, hook, left_out),
            stamp(files.root.in_view(files.nvml)),
            link_hook=None if "create-symlinks" in left_out else hook,
            has_hook=hook is not None,
        )

    def _dev_root(self, driver_root: Root) -> Root:
        """Return the root that holds /dev: a driver container's own, or else the host's."""
        if given := self._settings.dev_root:
            if given == self._settings.root:
                return driver_root
            return self._host.below(given) or self._host
        return driver_root if driver_root.exists("/dev/nvidiactl") else self._host

    def _hook(self) -> tuple[str | None, list[str]]:
        """The hook's path on the host, and the subcommands to leave out."""
        settings = self._settings
        if "all" in settings.disabled_hooks:
            return None, []
        path, lacking = choose_hook(self._host, settings.hook, settings.spare_hook)
        return path, [*lacking, *settings.disabled_hooks]
