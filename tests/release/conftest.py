"""The released commits, taken from git's history and installed beside today's code."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import released
from harness import long
from released import COMMITS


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
        if not (shutil.which("git") and released.export(commit, folder)):
            pytest.skip(
                f"needs the commit {commit[:7]} in git's history; in a shallow clone, run git fetch --unshallow"
            )
        released.install(folder)

    folder = once(f"release-{commit[:7]}", install)
    return Release(request.param, folder / "checkout", folder / "installed")
