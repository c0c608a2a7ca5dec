import pytest

from cdi.driver_files import MULTIARCH_DIR, Library, scan_driver

VERSION = "550.127.08"


def libraries_in(folder):
    names = ("libcuda", "libnvidia-ml")
    return tuple(Library(f"{folder}/{name}.so.{VERSION}", (f"{name}.so.1",)) for name in names)


def test_case_16_gke_keeps_its_tools_beside_lib64(tree):
    tree.driver("/home/kubernetes/bin/nvidia/lib64")
    tree.put("/home/kubernetes/bin/nvidia/bin/nvidia-smi")
    files = scan_driver(tree.root.below("/home/kubernetes/bin/nvidia"))
    assert files.libraries == libraries_in("/lib64")
    assert files.others == {"/usr/bin/nvidia-smi": "/bin/nvidia-smi"}


@pytest.mark.parametrize(
    "folder", ["/usr/local/glibc/usr/lib", "/usr/lib/nvidia/tesla", "/opt/nvidia/lib64"]
)
def test_case_17_libraries_are_found_with_no_linker_cache(tree, folder):
    tree.driver(folder)
    assert scan_driver(tree.root).libraries == libraries_in(folder)


def test_case_17_nixos_links_are_resolved_inside_the_root(tree):
    store = "/nix/store/abc-nvidia-x11/lib"
    tree.driver(store)
    tree.link("/run/opengl-driver", "/nix/store/def-graphics")
    tree.link("/nix/store/def-graphics/lib/libnvidia-ml.so.1", f"{store}/libnvidia-ml.so.1")
    assert scan_driver(tree.root).libraries == libraries_in(store)


def test_case_17_an_unknown_layout_needs_a_setting_or_a_linker_cache(tree):
    tree.driver("/srv/gpu")
    assert scan_driver(tree.root) is None
    assert scan_driver(tree.root, ["/srv/gpu"]).libraries == libraries_in("/srv/gpu")
    tree.put("/etc/ld.so.cache", b"glibc-ld.so.cache1.1\0/srv/gpu/libnvidia-ml.so.1\0")
    assert scan_driver(tree.root).libraries == libraries_in("/srv/gpu")


def test_debians_alternatives_lead_to_the_real_files(tree):
    current = f"{MULTIARCH_DIR}/nvidia/current"
    tree.driver(current)
    tree.link(f"{MULTIARCH_DIR}/libnvidia-ml.so.1", "/etc/alternatives/nvml")
    tree.link("/etc/alternatives/nvml", f"{current}/libnvidia-ml.so.1")
    assert scan_driver(tree.root).libraries == libraries_in(current)


def test_32_bit_libraries_are_passed_over_even_where_they_come_first(tree):
    tree.driver("/compat", bits=32)
    tree.library("/compat", "libnvcuvid", VERSION, bits=32)
    assert scan_driver(tree.root, ["/compat"]) is None
    tree.driver("/usr/lib64")
    assert scan_driver(tree.root, ["/compat"]).libraries == libraries_in("/usr/lib64")


def test_only_this_drivers_libraries_are_taken(tree):
    tree.driver("/usr/lib64", "535.54.03")
    tree.driver("/usr/lib64")
    tree.library("/usr/lib64", "libcudart", "12.4.127")
    tree.library("/usr/lib64", "libnvidia-container", "1.17.8")
    tree.library("/usr/lib64", "libnvidia-egl-gbm", "1.1.1")
    tree.library("/usr/lib64/vdpau", "libvdpau_nvidia", VERSION)
    assert [library.name for library in scan_driver(tree.root).libraries] == [
        f"libcuda.so.{VERSION}",
        "libnvidia-egl-gbm.so.1.1.1",
        f"libnvidia-ml.so.{VERSION}",
        f"libvdpau_nvidia.so.{VERSION}",
    ]


def test_a_driver_copied_without_its_links_is_found_by_sonames(tree):
    paths = ["/usr/lib64/libcuda.so.1", "/usr/lib64/libnvidia-ml.so.1"]
    for path in paths:
        tree.put(path)
    assert [library.path for library in scan_driver(tree.root).libraries] == paths


def test_case_21_files_are_looked_up_by_the_raw_version(tree):
    tree.driver("/usr/lib64")
    for version in (VERSION, "550.127.8"):
        tree.put(f"/lib/firmware/nvidia/{version}/gsp_ga10x.bin")
    files = scan_driver(tree.root)
    assert files.version == VERSION
    assert list(files.others.values()) == [f"/lib/firmware/nvidia/{VERSION}/gsp_ga10x.bin"]


@pytest.mark.parametrize(
    ("found", "target"),
    [
        ("/opt/bin/nvidia-smi", "/usr/bin/nvidia-smi"),
        ("/usr/share/vulkan/icd.d/nvidia_icd.json", "/etc/vulkan/icd.d/nvidia_icd.json"),
        ("/vulkan/icd.d/nvidia_icd.json", "/etc/vulkan/icd.d/nvidia_icd.json"),
        ("/etc/glvnd/egl_vendor.d/10_nvidia.json", "/usr/share/glvnd/egl_vendor.d/10_nvidia.json"),
    ],
)
def test_other_files_go_where_a_container_looks_for_them(tree, found, target):
    tree.driver("/usr/lib64")
    tree.put(found)
    assert scan_driver(tree.root).others == {target: found}
