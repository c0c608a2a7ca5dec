"""The image's nvidia-cdi-hook."""

import os
import re
from pathlib import Path

from cdi.root import Root
from plugin.host.hook import choose_hook, export_hook


def test_it_is_copied_to_where_the_host_can_run_it(tmp_path):
    source = tmp_path / "nvidia-cdi-hook"
    assert export_hook(tmp_path / "data", source) == ""
    source.write_text("#!/bin/sh")
    copy = export_hook(tmp_path / "data", source)
    assert copy == str(tmp_path / "data/nvidia-cdi-hook") and os.access(copy, os.X_OK)


def test_the_image_takes_its_hook_from_a_pinned_toolkit_by_default():
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    assert re.search(r"^ARG TOOLKIT_IMAGE=\S+/container-toolkit:v\d+\.\d+\.\d+$", dockerfile, re.M)


def test_with_no_mount_of_the_host_the_images_path_means_the_images_hook(tmp_path):
    """What is at that path on the host is unknown, and may be older or absent."""
    (spare := tmp_path / "hook").write_bytes(b"\x7fELF")
    for given in ("", "/usr/bin/nvidia-cdi-hook"):
        assert choose_hook(Root("/", "/"), given, str(spare))[0] == str(spare)
