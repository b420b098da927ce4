import itertools
import shutil
from pathlib import Path

import pytest

from harness import copy_project, toolkit
from stores import Relay, new_url


def copy_projects(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(
        Path(__file__).with_name("project"), copy_project(folder), dirs_exist_ok=True, ignore=ignored
    )


@pytest.fixture
def url():
    return new_url()


@pytest.fixture
def relay():
    with Relay() as relay:
        yield relay


@pytest.fixture
def new_machine(tmp_path):
    """Each call deletes the last machine's disk, and gives a copy of the project in another place."""
    numbers, disks = itertools.count(), []

    def make(loses_the_last=True):
        if disks and loses_the_last:
            shutil.rmtree(disks[-1])
        disks.append(tmp_path / f"machine{next(numbers)}")
        return copy_projects(disks[-1])

    return make


@pytest.fixture(scope="session")
def tuned(once):
    """The local folder of `tuned`, trained straight through."""

    def train(folder):
        toolkit("train", "tuned", "run_dir=run", cwd=copy_projects(folder))

    return next(once("tuned", train).glob("*/run"))
