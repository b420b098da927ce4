import json
import os
import shutil
import subprocess

import pytest

from toolkit.record.provenance.hardware import torch_build


def docker_says(*arguments):
    done = shutil.which("docker") and subprocess.run(["docker", *arguments], capture_output=True, text=True)
    return done.stdout.strip() if done and done.returncode == 0 else None


@pytest.fixture(scope="session")
def engine():
    if docker_says("version") is None:
        pytest.skip("needs a Docker engine")


@pytest.fixture(scope="session")
def image(engine):
    """The CPU image's name."""
    if docker_says("image", "inspect", "toolkit:cpu") is None:
        pytest.skip("needs the image: make build FLAVOR=cpu")
    return "toolkit:cpu"


@pytest.fixture
def provenance():
    return lambda run: json.loads((run / "provenance" / "attempt-1.json").read_text())


@pytest.fixture
def require_same_torch(provenance):
    """Bits are promised for one build of torch, and .venv may hold the CUDA build."""

    def require(run):
        inside, outside = provenance(run)["versions"]["torch"], torch_build()["torch"]
        if inside != outside:
            pytest.skip(f"cannot compare digests: the image has torch {inside}, and this Python {outside}")

    return require


@pytest.fixture
def owner(project):
    """The uid that owns the project: one without a name, where the tests may choose."""
    if os.getuid() == 0:
        subprocess.run(["chown", "-R", "4321:4321", project], check=True)
    return project.stat().st_uid
