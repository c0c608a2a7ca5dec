"""What pip installs is complete: the demo runs from it, away from the checkout.

Like any build by pip, these fetch the build backend from the package index.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.tiers import require

CHECKOUT = Path(__file__).resolve().parents[2]
PIP = (sys.executable, "-m", "pip")


def run(*argv, cwd):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(*PIP, "wheel", "--no-deps", CHECKOUT, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    """A repository of its own, so that changes not yet committed are tested too."""
    require(shutil.which("git"), "needs git")
    run("git", "init", "--bare", "source.git", cwd=folder)
    git = ("git", f"--git-dir={folder}/source.git", f"--work-tree={CHECKOUT}")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    run(*git, "add", "--all", cwd=CHECKOUT)
    run(*git, *author, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=CHECKOUT)
    return f"git+file://{folder}/source.git"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_demo_runs_outside_the_checkout(source, tmp_path):
    home = tmp_path / "venv"
    python = home / "bin/python"
    venv.create(home, symlinks=True)
    run(*PIP, f"--python={python}", "install", "--no-deps", source(tmp_path), cwd=tmp_path)
    # Borrow the dependencies. Python ignores the .pth files of a folder that is added this way,
    # and with them the editable install that leads to the checkout.
    [site_packages] = home.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    for package in ("plugin", "cdi", "protos"):
        origin = run(python, "-c", f"import {package}; print({package}.__file__)", cwd=tmp_path)
        assert origin.startswith(str(site_packages))
    assert "gpu-vfio-7" in run(home / "bin/gpu-dra", "demo", cwd=tmp_path)
    assert "--node-name" in run(home / "bin/gpu-kubelet-plugin", "--help", cwd=tmp_path)
