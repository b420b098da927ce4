"""What the command and the Makefile say where no engine can be used."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, TOOLKIT

# Root may open any socket, unless it gives that power up.
AS_ORDINARY_USER = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.getuid() == 0 else []
COMMANDS = {
    "toolkit": [*TOOLKIT, "train", "--image", "toolkit:cpu", "mipnerf_dyn"],
    "make": ["make", "build"],
}


@pytest.fixture(params=COMMANDS)
def command(request):
    if request.param == "make" and not (shutil.which("make") and shutil.which("docker")):
        pytest.skip("needs make and the docker command")
    return COMMANDS[request.param]


def run(command, engine_socket):
    env = os.environ | {"DOCKER_HOST": f"unix://{engine_socket}", "MAKEFLAGS": ""}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def refusal(command, engine_socket):
    done = run(command, engine_socket)
    assert (done.returncode, done.stderr.count("error: ")) == (2, 1), done.stderr
    return done.stderr


def test_no_engine(command):
    assert "No Docker engine answers" in refusal(command, "/nonexistent/docker.sock")


def test_no_permission_on_the_socket(command):
    # Not under tmp_path, which can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as closed_to_us:
        path = Path(folder, "docker.sock")
        closed_to_us.bind(str(path))
        path.chmod(0)
        assert "Join the docker group" in refusal([*AS_ORDINARY_USER, *command], path)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_train_falls_back_to_the_venv_and_leaves_arguments_alone():
    arguments = "run_dir='runs/${seed} $(x)'"
    said = run(["make", "--dry-run", "train", "EXP=it's", f"ARGS={arguments}"], "/nonexistent/docker.sock").stdout
    assert "Training in .venv (no Docker engine with NVIDIA support answers)" in said
    assert f"toolkit train 'it'\\''s' {arguments}\n" in said
