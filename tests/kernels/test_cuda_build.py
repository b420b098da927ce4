"""torch's CUDA build, which imports without a card."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.record.provenance.hardware import torch_build

from harness import started

PROGRAMS = Path(__file__).with_name("programs")
pytestmark = pytest.mark.skipif(not torch_build()["cuda"], reason="needs torch's CUDA build, though no card")


def test_every_stand_in_is_registered_for_cuda():
    done = subprocess.run([sys.executable, PROGRAMS / "registered.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found.pop("replaced") > 50
    assert found == {"still_torchs": [], "left_out": {}, "reaches_a_stand_in": True, "started_cuda": False}


def test_portable_arithmetic_installs_for_cuda():
    """Unlike the simulated device, CUDA lacks some of the CPU's kernels."""
    done = subprocess.run([sys.executable, PROGRAMS / "portable_on_cuda.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def train(project, tmp_path):
    """With a driver that only takes notes. Returns the output, and the rank of each process that has used it."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", PROGRAMS / "driver.c"], check=True)
    (log := tmp_path / "driver.log").touch()
    libraries = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))

    def train(*overrides):
        env = {"LD_LIBRARY_PATH": libraries, "DRIVER_LOG": str(log)}
        with started("train", "tricky", "nproc=2", "steps=2", *overrides, cwd=project, env=env) as launcher:
            output = launcher.communicate(timeout=300)[0]
        # The launcher counts the cards, and then starts a new interpreter, which inherits nothing of CUDA.
        users = map(str.split, log.read_text().splitlines())
        return output, {rank for pid, rank in users if int(pid) != launcher.pid}

    return train


def test_cuda_starts_in_the_ranks_and_not_in_the_process_that_forks_them(train):
    output, ranks = train("device=cuda")
    assert "A GPU is present, but torch" in output  # so a rank has come as far as it can without a card
    assert ranks
    assert ranks <= {"0", "1"}


def test_nor_does_it_start_in_a_parent_that_imports_torch_for_cpu_ranks(train):
    output, ranks = train("device=cpu")
    assert "Finished at step 2" in output
    assert ranks <= {"0", "1"}
