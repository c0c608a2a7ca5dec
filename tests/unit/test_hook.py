"""The image's nvidia-cdi-hook."""

import os
import re
from pathlib import Path

from plugin.host.hook import export_hook


def test_it_is_copied_to_where_the_host_can_run_it(tmp_path):
    source = tmp_path / "nvidia-cdi-hook"
    assert export_hook(tmp_path / "data", source) == ""
    source.write_text("#!/bin/sh")
    copy = export_hook(tmp_path / "data", source)
    assert copy == str(tmp_path / "data/nvidia-cdi-hook") and os.access(copy, os.X_OK)


def test_the_image_takes_its_hook_from_a_pinned_toolkit_by_default():
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    assert re.search(r"^ARG TOOLKIT_IMAGE=\S+/container-toolkit:v\d+\.\d+\.\d+$", dockerfile, re.M)
