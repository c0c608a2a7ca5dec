"""Builds the CDI container edits that make an NVIDIA driver and its GPUs usable."""

import re
from collections.abc import Collection, Iterable, Iterator
from posixpath import basename, dirname

from cdi.driver_files import MULTIARCH_DIR, DriverFiles, Library
from cdi.root import Root
from cdi.spec import DeviceNode, Edits, Hook, Mount

# Keeps an NVIDIA container runtime from adding GPUs of its own choosing.
NO_OTHER_GPUS = Edits(env=("NVIDIA_VISIBLE_DEVICES=void",))

READ_ONLY = ("ro", "nosuid", "nodev", "rbind", "rprivate")
WRITABLE = ("nosuid", "nodev", "rbind", "rprivate", "noexec")

CONTROL_NODES = (
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    "/dev/nvidia-modeset",
)
CAPABILITY_NODE = "/dev/nvidia-caps/nvidia-cap"
SOCKETS = ("/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket")
_EXTRAS = {
    "gdrcopy": ("/dev", "gdrdrv", ()),
    "gds": ("/dev", r"nvidia-fs\d+", ("/run/udev", "/etc/cufile.json")),
    "mofed": ("/dev/infiniband", r"uverbs\d+|rdma_cm", ()),
}

# The loaders of the Debian and of the Red Hat family search these with no cache and no variable.
_LOADER_DIRS = (MULTIARCH_DIR, "/usr/lib64")

# Names that programs open, whether or not the driver's installer made the link.
_EXPECTED_LINKS = {
    "libcuda": ("libcuda.so", "libcuda.so.1"),
    "libnvidia-opticalflow": ("libnvidia-opticalflow.so",),
    "libGLX_nvidia": ("libGLX_indirect.so.0",),
    "libnvidia-allocator": ("gbm/nvidia-drm_gbm.so",),
    "libnvidia-vulkan-producer": ("libnvidia-vulkan-producer.so",),
}


NEWER_HOOKS = ("enable-cuda-compat", "disable-device-node-modification")
"""Toolkits before 1.17.8 lack some of these, and fail a container that asks for one."""
NEWEST_HOOKS = ("update-application-profile",)
"""From toolkit 1.20 on."""


def driver_edits(files: DriverFiles, hook: str | None, lacking: Collection[str] = ()) -> Edits:
    """Return the edits that last as long as the driver does. `hook` is a path on the host."""
    libraries = _through_hook(files, hook, lacking) if hook else _without_hook(files)
    others = (Mount(files.root.on_host(path), to, READ_ONLY) for to, path in files.others.items())
    return NO_OTHER_GPUS + libraries + Edits(mounts=tuple(others))


def shared_edits(driver_root: Root, dev_root: Root) -> Edits:
    """Return edits for the control nodes and sockets, which come and go under one driver."""
    mounts = []
    for socket in SOCKETS:
        if path := driver_root.resolve(socket) or driver_root.resolve(f"/var{socket}"):
            mounts.append(Mount(driver_root.on_host(path), socket, WRITABLE))
    return device_nodes(dev_root, CONTROL_NODES) + Edits(mounts=tuple(mounts))


def device_nodes(dev_root: Root, paths: Iterable[str]) -> Edits:
    """Return edits for the nodes that exist. Any user in the container may open them."""
    found = ((path, dev_root.resolve(path)) for path in paths)
    nodes = (
        DeviceNode(path, dev_root.on_host(real), file_mode=0o666) for path, real in found if real
    )
    return Edits(device_nodes=tuple(nodes))


def drm_links(hook: str, address: str, nodes: Edits) -> Edits:
    """Return a hook that links /dev/dri/by-path, where graphics programs find DRM nodes."""
    names = (basename(node.path) for node in nodes.device_nodes)
    links = [
        f"../{name}::/dev/dri/by-path/pci-{address}-{kind}"
        for name in names
        for kind in ("card", "render")
        if name.startswith(kind)
    ]
    return Edits(hooks=(_hook(hook, "create-symlinks", "--link", links),) if links else ())


def capability_node(dev_root: Root, major: int, minor: int) -> Edits:
    """Return a MIG capability node by its numbers, since the host creates it only on demand."""
    path = f"{CAPABILITY_NODE}{minor}"
    return Edits(device_nodes=(DeviceNode(path, dev_root.on_host(path), "c", major, minor, 0o444),))


def extra_edits(name: str, driver_root: Root, dev_root: Root, host: Root) -> Edits:
    """Return the edits for `gdrcopy`, `gds` or `mofed`; none if its device nodes are missing."""
    folder, pattern, files = _EXTRAS[name]
    edits = Edits()
    for root in (host, dev_root):  # Some of these modules are the host's, and some the driver's.
        names = (entry for entry in root.listdir(folder) if re.fullmatch(pattern, entry))
        if (found := device_nodes(root, (f"{folder}/{entry}" for entry in names))) != Edits():
            edits = found
    if edits == Edits():
        return edits
    for path in files:
        if owner := next((root for root in (driver_root, host) if root.exists(path)), None):
            edits += Edits(mounts=(Mount(owner.on_host(path), path, READ_ONLY),))
    return edits


def _links(library: Library) -> list[str]:
    expected = _EXPECTED_LINKS.get(library.name.partition(".so")[0], ())
    return sorted({*library.aliases, *expected} - {library.name})


def _without_hook(files: DriverFiles) -> Edits:
    """Mount each library name where loaders search, since nothing can link or run ldconfig."""
    mounts = (
        Mount(files.root.on_host(library.path), f"{folder}/{name}", READ_ONLY)
        for folder in _LOADER_DIRS
        for library in files.libraries
        for name in _mounted_names(library)
    )
    return Edits(mounts=tuple(mounts))


def _mounted_names(library: Library) -> Iterator[str]:
    prefix = "vdpau/" if library.name.startswith("libvdpau_") else ""
    return (prefix + name for name in (library.name, *_links(library)))


def _hook(path: str, name: str, flag: str, values: Iterable[str]) -> Hook:
    program = ("nvidia-ctk", "hook") if basename(path) == "nvidia-ctk" else ("nvidia-cdi-hook",)
    args = (*program, name, *(word for value in values for word in (flag, value)))
    return Hook("createContainer", path, args, env=("NVIDIA_CTK_DEBUG=false",))


def _through_hook(files: DriverFiles, hook: str, lacking: Collection[str]) -> Edits:
    links = (
        f"{'../' * name.count('/')}{library.name}::{dirname(library.path)}/{name}"
        for library in files.libraries
        for name in _links(library)
    )
    folders = dict.fromkeys(dirname(library.path) for library in files.libraries)
    calls: dict[str, tuple[str, Iterable[str]]] = {
        "create-symlinks": ("--link", links),
        "enable-cuda-compat": ("--host-driver-version", [files.version]),
        "update-ldcache": ("--folder", folders),
        "disable-device-node-modification": ("", ()),
        "update-application-profile": ("", ()),
    }
    return Edits(
        env=(f"NVIDIA_CTK_LIBCUDA_DIR={dirname(files.nvml)}",),
        mounts=tuple(
            Mount(files.root.on_host(library.path), library.path, READ_ONLY)
            for library in files.libraries
        ),
        hooks=tuple(
            _hook(hook, name, *call) for name, call in calls.items() if name not in lacking
        ),
    )
