"""Builds what the guest boots: a Debian kernel, and an initramfs with its modules and ours."""

import fcntl
import hashlib
import lzma
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from .packages import Packages
from .shell import call, pipeline, say

DEFAULT_KERNEL = "6.12"
# Debian 12's own series has no number in the name of its metapackage.
HEADERS = {"6.1": "linux-headers-amd64"}
GUEST_FILES = Path(__file__).resolve().parent / "guest"
CACHE = Path(
    os.environ.get("VFIO_VM_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vfio-vm")
).resolve()

# What is kept of the kernel package.  Some kernels have a few of these modules built in.
KERNEL_FILES = re.compile(
    r"vmlinuz-.*|(9p|9pnet|9pnet_virtio|netfs|fscache|overlay|virtio|virtio_ring|virtio_pci\w*"
    r"|irqbypass|pci-stub|vfio[\w-]*)\.ko(\.xz)?"
)


def image_dir(kernel, iommufd):
    """Where the image lives.  The name changes whenever a guest file does."""
    digest = hashlib.sha256(KERNEL_FILES.pattern.encode())
    for path in sorted(GUEST_FILES.iterdir()):
        digest.update(path.read_bytes())
    return CACHE / f"{kernel}{'-iommufd' if iommufd else ''}-{digest.hexdigest()[:12]}"


def unpack_vmlinux(bzimage):
    """Return the ELF kernel inside a bzImage; unpacking it under emulation is slow."""
    image = bzimage.read_bytes()
    offset = (image[0x1F1] + 1) * 512 + int.from_bytes(image[0x248:0x24C], "little")
    length = int.from_bytes(image[0x24C:0x250], "little") - 4  # ends with the unpacked size
    payload = image[offset : offset + length]
    tool = "xz" if payload.startswith(b"\xfd7zXZ") else "zstd"
    return subprocess.run([tool, "-d"], input=payload, capture_output=True, check=True).stdout


def build_modules(tree, abi, source, iommufd):
    """Compile guest/*.c (and, if asked, VFIO with iommufd) against the unpacked headers."""
    headers = tree / f"usr/src/linux-headers-{abi}-amd64"
    (headers / "Makefile").write_text(
        f"include {tree}/usr/src/linux-headers-{abi}-common/Makefile\n"
    )
    call("make", f"-j{os.cpu_count()}", "-C", headers, f"M={source}", "modules",
         "CONFIG_DEBUG_INFO_BTF_MODULES=", f"WITH_IOMMUFD={'y' if iommufd else ''}")  # fmt: skip
    return list(source.glob("*.ko"))


def build_initramfs(root, release, busybox, modules, output):
    module_dir = root / "lib/modules" / release
    module_dir.mkdir(parents=True)
    for module in modules:  # a later module replaces an earlier one of the same name
        code = module.read_bytes()
        target = module_dir / module.name.removesuffix(".xz")
        target.write_bytes(lzma.decompress(code) if module.suffix == ".xz" else code)
        # The guest has no use for debug and type information.
        call("objcopy", "--strip-debug", "--remove-section=.BTF", target)
    call("/sbin/depmod", "-b", root, release)
    (root / "bin").mkdir()
    shutil.copy(busybox, root / "bin")
    shutil.copy(GUEST_FILES / "init", root)
    (root / "init").chmod(0o755)
    pipeline('find . | "$1" cpio -o -H newc > "$2"', busybox, output, cwd=root)


def build_image(work, kernel, iommufd):
    stock, tree, source, image = (work / name for name in ("stock", "tree", "source", "image"))
    stock.mkdir()
    image.mkdir()
    shutil.copytree(GUEST_FILES, source)

    # The name is either a series' metapackage or an exact kernel; both lead to the same parts.
    packages = Packages(work)
    depends = packages.field(HEADERS.get(kernel, f"linux-headers-{kernel}-amd64"), "Depends")
    abi = re.search(r"linux-headers-(\S+)-(?:amd64|common)", depends)[1]
    release = f"{abi}-amd64"
    headers = f"linux-headers-{release}"
    kbuild = re.search(r"linux-kbuild-[^\s,]+", packages.field(headers, "Depends"))[0]

    say(f"unpacking Linux {release}")
    packages.pick(f"linux-image-{release}", KERNEL_FILES, stock)
    for name in (headers, f"linux-headers-{abi}-common", kbuild, "busybox-static"):
        packages.unpack(name, tree)
    if iommufd:
        name = f"linux-source-{DEFAULT_KERNEL}"
        pipeline(
            'dpkg-deb --fsys-tarfile "$1" | tar -xO "./usr/src/$2.tar.xz" | xz -dT0 |'
            ' tar -x --strip-components=1 "$2"/{drivers/iommu,drivers/vfio,lib/interval_tree.c}',
            packages.download(name, packages.field(headers, "Version")),
            name,
            cwd=source,
        )

    say("building modules")
    modules = [*stock.glob("*.ko*"), *build_modules(tree, abi, source, iommufd)]
    build_initramfs(work / "initramfs", release, tree / "bin/busybox", modules, image / "initramfs")
    (image / "vmlinux").write_bytes(unpack_vmlinux(stock / f"vmlinuz-{release}"))
    return image


def install(kernel, iommufd):
    """Return the image's folder, after building it unless it is cached."""
    CACHE.mkdir(parents=True, exist_ok=True)
    target = image_dir(kernel, iommufd)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=CACHE, prefix="build-") as work:
                build_image(Path(work), kernel, iommufd).rename(target)
    return target
