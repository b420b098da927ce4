"""A released commit, taken from git's history and installed beside today's code."""

import os
import subprocess
import sys

from harness import ROOT

# By the format of the run folders that each writes.
COMMITS = {1: "7970adf4d041689729136d87ab31a93d29d493d8", 2: "774dd027efbe231663094302475742fa07b99f83"}


def export(commit, folder):
    """Into `folder / "checkout"`. Returns whether git has the commit."""
    archive, checkout = folder / "release.tar", folder / "checkout"
    git = ["git", "-c", "safe.directory=*", "archive", "--output", archive, commit]
    if subprocess.run(git, cwd=ROOT, capture_output=True).returncode:
        return False
    checkout.mkdir()
    subprocess.run(["tar", "-xf", archive], cwd=checkout, check=True)
    return True


def install(folder):
    """What `export` has put there. Returns the folder for PYTHONPATH."""
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", folder / "installed"]
    subprocess.run([*pip, folder / "checkout"], env=os.environ | {"PYTHONPATH": ""}, check=True)
    return folder / "installed"
