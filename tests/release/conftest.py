"""The released commit, taken from git's history and installed beside today's code."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import ROOT

RELEASE = "7970adf4d041689729136d87ab31a93d29d493d8"


@dataclass(frozen=True)
class Release:
    checkout: Path
    installed: Path

    @property
    def env(self):
        """With these variables, a command and its ranks find the release before today's code."""
        return {"PYTHONPATH": str(self.installed)}


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    release, archive = Release(folder / "checkout", folder / "installed"), folder / "release.tar"
    git = ["git", "-c", "safe.directory=*", "archive", "--output", archive, RELEASE]
    if not shutil.which("git") or subprocess.run(git, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs the commit {RELEASE[:7]} in git's history; in a shallow clone, run git fetch --unshallow")
    release.checkout.mkdir()
    subprocess.run(["tar", "-xf", archive], cwd=release.checkout, check=True)
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", release.installed, release.checkout]
    subprocess.run(pip, env=os.environ | {"PYTHONPATH": ""}, check=True)
    return release
