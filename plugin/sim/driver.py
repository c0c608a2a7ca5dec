"""Lays out the files of an NVIDIA driver. They have a real driver's names, and no content."""

from pathlib import Path

from cdi.driver_files import MULTIARCH_DIR

# Each library and the number in its SONAME, if that is not the driver's version.
_LIBRARIES = {
    "libcuda": 1,
    "libnvidia-ml": 1,
    "libnvidia-ptxjitcompiler": 1,
    "libnvidia-nvvm": 4,
    "libnvcuvid": 1,
    "libnvidia-encode": 1,
    "libnvidia-allocator": 1,
    "libEGL_nvidia": 0,
    "libGLX_nvidia": 0,
    "libnvidia-glcore": None,
    "libnvidia-glvkspirv": None,
    "vdpau/libvdpau_nvidia": 1,
}
_CONFIGS = (
    "usr/share/vulkan/icd.d/nvidia_icd.json",
    "usr/share/glvnd/egl_vendor.d/10_nvidia.json",
)
_SMI = """#!/bin/sh
[ "$1" = compute-policy ] && exec "${{GPU_DRA_SIM_PYTHON:-python3}}" -P -m plugin.sim.programs "$@"
echo "Simulated NVIDIA driver {version}"
for node in /dev/nvidia[0-9]*; do [ -e "$node" ] && echo "GPU: $node"; done
"""
_MPS = """#!/bin/sh
export GPU_DRA_SIM_RELEASE={release}
exec "${{GPU_DRA_SIM_PYTHON:-python3}}" -P -m plugin.sim.mps "$@"
"""


def install_files(
    root: Path, version: str, library_dir: str = MULTIARCH_DIR, program_dir: str = "/usr/bin"
) -> None:
    firmware = f"lib/firmware/nvidia/{version}/gsp_ga10x.bin"
    for name in (*_CONFIGS, firmware):
        _put(root / name)
    _put(root / program_dir.lstrip("/") / "nvidia-smi", _SMI.format(version=version))
    mps = _MPS.format(release=version.partition(".")[0])
    _put(root / program_dir.lstrip("/") / "nvidia-cuda-mps-control", mps)
    for name, soname in _LIBRARIES.items():
        library = root / library_dir.lstrip("/") / f"{name}.so.{version}"
        _put(library)
        if soname is not None:
            library.with_name(f"{Path(name).name}.so.{soname}").symlink_to(library.name)


def _put(path: Path, text: str = "") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
