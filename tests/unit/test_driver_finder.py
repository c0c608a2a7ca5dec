import os
import shutil
from unittest.mock import Mock

import pytest

from cdi.root import Root
from plugin.host import driver as driver_module
from plugin.host.driver import DriverFinder, DriverSettings, stamp
from plugin.host.sysfs import Sysfs

OPERATOR = "/run/nvidia/driver"
GKE = "/home/kubernetes/bin/nvidia"
TOOLKIT_HOOK = "/usr/local/nvidia/toolkit/nvidia-cdi-hook"
PACKAGED_HOOK = "/usr/bin/nvidia-cdi-hook"


@pytest.fixture
def finder(tree):
    def finder(root=OPERATOR, *, host=tree.root, **settings):
        settings = DriverSettings(root, str(tree.path("/driver-root")), **settings)
        return DriverFinder(settings, host, Sysfs(tree.path("/sys"), lambda _: None))

    return finder


def settled(finder):
    """The scan that finds a driver earns one more, for what an installer wrote meanwhile."""
    finder.current()
    return finder.current()


def mark_changed(path):
    """Two changes within one tick of the file system's clock have the same stamp."""
    before = stamp(path)
    while stamp(path) == before:
        os.utime(path)


@pytest.mark.parametrize("root", ["/", OPERATOR, GKE])
@pytest.mark.parametrize("auto", [False, True])
def test_a_driver_is_found_under_a_given_or_usual_root(tree, finder, root, auto):
    tree.driver(f"{root}/lib64")
    driver = finder("auto" if auto else root).current()
    assert driver.files.root.host == root
    assert driver.nvml_library == str(tree.path(f"{root}/lib64/libnvidia-ml.so.550.127.08"))


def test_of_two_drivers_the_one_that_fits_the_module_wins(tree, finder):
    tree.driver("/usr/lib64", "535.54.03")
    tree.driver(f"{OPERATOR}/usr/lib64", "580.105.08")
    tree.put("/sys/module/nvidia/version", b"580.105.08\n")
    assert finder("auto").current().files.root.host == OPERATOR


def test_case_16_a_mount_of_the_driver_root_alone_is_enough(tree, finder):
    tree.driver("/driver-root/lib64")
    driver = finder(GKE, host=Root("/", "/")).current()
    assert driver.files.root == Root(GKE, str(tree.path("/driver-root")))
    assert driver.dev_root.host == "/"


@pytest.mark.parametrize(
    ("file", "given", "expected"),
    [
        (f"{OPERATOR}/dev/nvidiactl", "", OPERATOR),
        (f"{OPERATOR}/dev/null", "", "/"),
        (f"{OPERATOR}/dev/nvidiactl", "/", "/"),
        ("/dev/nvidiactl", OPERATOR, OPERATOR),
        ("/srv/dev/nvidiactl", "/srv", "/srv"),
    ],
)
def test_case_16_the_dev_root_is_found_separately(tree, finder, file, given, expected):
    tree.driver(f"{OPERATOR}/usr/lib64")
    tree.put(file)
    assert finder(dev_root=given).current().dev_root.host == expected


@pytest.mark.parametrize(
    ("installed", "given", "expected"),
    [
        ([], "", set()),
        ([OPERATOR + PACKAGED_HOOK], "", set()),
        ([PACKAGED_HOOK], "", {PACKAGED_HOOK}),
        ([PACKAGED_HOOK, TOOLKIT_HOOK], "", {TOOLKIT_HOOK}),
        ([PACKAGED_HOOK, "/opt/nvidia-ctk"], "/opt/nvidia-ctk", {"/opt/nvidia-ctk"}),
        ([PACKAGED_HOOK], "/opt/nvidia-ctk", {PACKAGED_HOOK}),  # No container would start.
    ],
)
def test_a_hook_is_used_if_given_or_found_on_the_host(tree, finder, installed, given, expected):
    tree.driver(f"{OPERATOR}/usr/lib64")
    for path in installed:
        tree.put(path)
    assert {hook.path for hook in finder(hook=given).current().edits.hooks} == expected


OLDEST = ["create-symlinks", "update-ldcache"]
NEWER = [*OLDEST, "enable-cuda-compat", "disable-device-node-modification"]


@pytest.mark.parametrize("names", [OLDEST, NEWER, [*NEWER, "update-application-profile"]])
@pytest.mark.parametrize("suffix", ["", ".real"])
def test_a_hook_is_asked_only_for_what_its_binary_has(tree, finder, names, suffix):
    tree.driver(f"{OPERATOR}/usr/lib64")
    tree.put(TOOLKIT_HOOK, f'#! /bin/sh\n{TOOLKIT_HOOK}.real "$@"\n'.encode())
    tree.put(TOOLKIT_HOOK + suffix, b"\x7fELF" + " ".join(names).encode())
    assert {hook.args[1] for hook in finder().current().edits.hooks} == set(names)


def test_the_images_hook_serves_a_host_that_has_none(tree, finder):
    tree.driver(f"{OPERATOR}/usr/lib64")
    tree.put("/spare", b"\x7fELF update-application-profile")
    hooks = finder(spare_hook=str(tree.path("/spare"))).current().edits.hooks
    assert {hook.path for hook in hooks} == {str(tree.path("/spare"))}
    assert hooks[-1].args == ("nvidia-cdi-hook", "update-application-profile")


def test_files_are_scanned_again_only_after_a_change(tree, finder, monkeypatch):
    tree.driver(f"{OPERATOR}/usr/lib64")
    drivers = finder()
    first = settled(drivers)
    scan = Mock(wraps=driver_module.scan_driver)
    monkeypatch.setattr(driver_module, "scan_driver", scan)
    assert all(drivers.current() is first for _ in range(10))
    assert scan.call_count == 0

    tree.library(f"{OPERATOR}/usr/lib64", "libnvcuvid", "550.127.08")
    mark_changed(tree.path(f"{OPERATOR}/usr/lib64"))
    assert len(drivers.current().files.libraries) == 3


def test_case_18_a_replaced_driver_is_followed_and_its_stale_mount_is_not_used(tree, finder):
    for root in (OPERATOR, "/driver-root"):
        tree.driver(f"{root}/usr/lib64", "570.133.20")
    drivers = finder()
    assert settled(drivers).files.version == "570.133.20"
    shutil.rmtree(tree.path(OPERATOR))
    assert drivers.current() is None
    tree.driver(f"{OPERATOR}/usr/lib64", "580.105.08")
    assert drivers.current().files.version == "580.105.08"


def test_case_17_a_missing_driver_is_reported_with_the_places_searched(finder):
    drivers = finder(library_dirs=("/srv/gpu",))
    assert drivers.current() is None
    for word in (OPERATOR, "/srv/gpu", "/usr/lib64", "--driver-library-path"):
        assert word in drivers.where_searched()
