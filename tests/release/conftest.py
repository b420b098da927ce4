"""The released commits, taken from git's history and installed beside today's code."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import ROOT, long

# By the format of the run folders that each writes.
COMMITS = {1: "7970adf4d041689729136d87ab31a93d29d493d8", 2: "774dd027efbe231663094302475742fa07b99f83"}


@dataclass(frozen=True)
class Release:
    format_version: int
    checkout: Path
    installed: Path

    @property
    def env(self):
        """With these variables, a command and its ranks find the release before today's code."""
        return {"PYTHONPATH": str(self.installed)}


@pytest.fixture(
    scope="session", params=[each if each == max(COMMITS) else long(each) for each in COMMITS], ids=["0.1.0", "0.2.0"]
)
def release(request, once):
    commit = COMMITS[request.param]

    def install(folder):
        archive, checkout = folder / "release.tar", folder / "checkout"
        git = ["git", "-c", "safe.directory=*", "archive", "--output", archive, commit]
        if not shutil.which("git") or subprocess.run(git, cwd=ROOT, capture_output=True).returncode:
            pytest.skip(
                f"needs the commit {commit[:7]} in git's history; in a shallow clone, run git fetch --unshallow"
            )
        checkout.mkdir()
        subprocess.run(["tar", "-xf", archive], cwd=checkout, check=True)
        offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", folder / "installed", checkout]
        subprocess.run(pip, env=os.environ | {"PYTHONPATH": ""}, check=True)

    folder = once(f"release-{commit[:7]}", install)
    return Release(request.param, folder / "checkout", folder / "installed")
