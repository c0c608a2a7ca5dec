"""What we read from the host gives a value or our own error, whatever is in the file."""

import json
import os
import platform
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from hypothesis import example, given
from hypothesis import strategies as st

from cdi.root import Root
from plugin.doctor.runtime import check_cdi
from plugin.host.kernel_log import Xid, parse_record
from plugin.host.modules import VfioModules
from plugin.host.pci_ids import PciIds
from plugin.host.proc import Proc
from plugin.model.claim_ref import ClaimRef
from plugin.model.errors import PluginError
from plugin.runtime.timing import Deadline
from plugin.state.folder import RecordFolder
from tests.support.fuzzing import garbled, quick, values, words


@contextmanager
def host(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        yield Root("/", os.path.realpath(folder))


@quick
@given(words, st.data())
def test_a_record_comes_back_as_it_was_saved_or_is_set_aside(name, data):
    with host({}) as root:
        folder = RecordFolder(Path(root.view), ClaimRef, sync=False)
        folder.save("key", record := ClaimRef("default", name, "uid"))
        assert folder.load() == ({"key": record}, [])
        path = Path(root.view, "key.json")
        path.write_bytes(data.draw(garbled(path.read_bytes())))
        assert folder.load() in (({"key": record}, []), ({}, ["key"]))


def test_a_record_that_is_nested_too_deeply_is_set_aside():
    with host({"key.json": b'{"record":' + b"[" * 200_000}) as root:
        assert RecordFolder(Path(root.view), ClaimRef, sync=False).load() == ({}, ["key"])


@quick
@given(st.integers(0, 2**64), st.integers(0, 255), st.integers(0, 999), words)
def test_an_xid_is_read_whatever_its_process_is_called(sequence, bus, number, name):
    line = f"4,{sequence},0,-;NVRM: Xid (PCI:0000:{bus:02x}:00): {number}, pid=1, name={name}"
    assert parse_record(line.encode()) == Xid(sequence, f"0000:{bus:02x}:00.0", number)


@quick
@given(
    garbled(
        b"4,7,0,-;NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0 to 0x1 (R)",
        b"4,8,0,-;NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
    )
)
@example(b"4," + b"9" * 5000 + b",0,-;NVRM: loading NVIDIA UNIX")
def test_any_line_of_the_kernels_log_is_a_record_or_is_passed_over(line):
    record = parse_record(line)
    assert record is None or (b"NVRM: " in line and record.sequence >= 0)


_PCI_IDS = b"#\n1002  AMD\n\t2330  Other\n10de  NVIDIA\n\t0020  NV4\n\t\t1043 0200  Sub\n"


@quick
@given(st.text(min_size=1).filter(lambda t: "\n" not in t and t[0] != " "), garbled(_PCI_IDS))
def test_a_product_name_is_found_under_its_own_vendor(name, noise):
    with host({"usr/share/misc/pci.ids": _PCI_IDS + f"\t2330  {name}\n".encode()}) as root:
        assert PciIds([root]).product_name(0x2330) == name
    with host({"usr/share/misc/pci.ids": noise}) as root:
        assert "\n" not in (PciIds([root]).product_name(0x20) or "")


@quick
@given(garbled(b"alias vfio_pci:v*d* vfio_pci\nalias vfio_pci:v000010DEd* nvgrace_gpu_vfio_pci\n"))
@example(b"alias vfio_pci:v000010DEd*")
def test_any_table_of_aliases_gives_a_vfio_driver(table):
    sysfs = SimpleNamespace(modalias=lambda _: "pci:v000010DEd00002342", has_driver=lambda _: True)
    with host({f"lib/modules/{platform.release()}/modules.alias": table}) as root:
        assert VfioModules(root, sysfs).driver_for("address", Deadline(0)).endswith("vfio_pci")


_MIG = "proc/driver/nvidia/capabilities/gpu0/mig/gi1"
_PROC = {
    "proc/sys/kernel/random/boot_id": b"id\n",
    "proc/2/stat": b"2 (kthreadd) S 0 0 0 0 -1 2129984 0\n",
    "proc/7/cgroup": b"0::/kubepods-pod0a1b2c3d_0000_4000_8000_0a1b2c3d4e5f.slice\n",
    "proc/devices": b"Character devices:\n236 nvidia-caps\n",
    f"{_MIG}/access": b"DeviceFileMinor: 12\n",
    f"{_MIG}/ci0/access": b"DeviceFileMinor: 13\n",
}


@quick
@given(st.one_of([st.tuples(st.just(name), garbled(data)) for name, data in _PROC.items()]))
@example(("proc/2/stat", b"2 (kthreadd) S 0 0 0 0 -1 x 0\n"))
@example(("proc/devices", b"1 \xff\n236 nvidia-caps\n"))
def test_a_garbled_file_in_proc_gives_an_answer_or_our_error(file):
    with host(_PROC | dict([file])) as root:
        proc = Proc(root)
        assert (proc.running_pods() is not None) == proc.sees_host()
        with suppress(PluginError):
            assert len(proc.mig_capabilities(0, 1, 0)) == 2


_paths = st.lists(st.sampled_from(["a", "b", "c", "..", ".", ""]), max_size=4).map("/".join)


@quick
@given(st.dictionaries(st.sampled_from(["b", "c", "a/a", "a/b"]), _paths.filter(bool)), _paths)
@example({}, "a\0")
def test_a_resolved_path_stays_in_the_tree_and_has_no_links(links, path):
    with host({"a/c": b""}) as root:
        for name, target in links.items():
            Path(root.view, name).symlink_to(target)
        if (resolved := root.resolve(f"/{path}")) is not None:
            assert Path(root.view + resolved).resolve(strict=True) == Path(root.view + resolved)
            assert root.resolve(resolved) == resolved


_TOML = b'version = 2\nimports = ["*.toml"]\n[plugins.cri]\nenable_cdi = true\n'
_settings = st.builds(
    lambda key, value: f"enable_cdi = true\n{key} = {json.dumps(value)}".encode(),
    st.sampled_from(["imports", "cdi_spec_dirs", "version"]),
    values,
)


@quick
@given(garbled(_TOML) | _settings, st.just("2.0.1") | words)
@example(b"imports = [1]", "2.0.1")
@example(b"cdi_spec_dirs = 1", "2.0.1")
@example(b"", "9" * 5000)
def test_doctor_has_a_finding_for_any_configuration_of_containerd(config, version):
    with host({"etc/containerd/config.toml": config}) as root:
        assert check_cdi(root, "/var/run/cdi", f"containerd://{version}").check == "CDI"
