"""The README's example, and the package as users install it."""

import shutil
import site
import subprocess
import sys
import zipfile

import pytest

from harness import ROOT, code_block, show, toolkit

TINY = ["steps=2", "nproc=1", "data.downscale=8", "evaluation.animation_frames=2", "run_dir=run"]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_readmes_experiment_learns(tmp_path):
    (tmp_path / "sine.py").write_text(code_block("README.md", "def main"))
    (tmp_path / "sine.yaml").write_text(code_block("README.md", "entry:", language="yaml"))
    toolkit("train", "sine.yaml", "nproc=3", cwd=tmp_path)
    (folder,) = tmp_path.glob("runs/sine-*")
    assert show(folder)["metrics"]["val/loss"] < 0.01
    toolkit("verify", "latest", "nproc=1", cwd=tmp_path)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("toolkit", "cfgs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.mark.long
def test_the_wheel_is_whole_and_trains_outside_the_checkout(repository, tmp_path):
    sources = [path.relative_to(repository) for path in repository.glob("*/**/*") if path.is_file()]
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=repository)
    (wheel,) = tmp_path.glob("*.whl")
    expected = {str(path if path.parts[0] == "toolkit" else "toolkit" / path) for path in sources}
    assert expected - set(zipfile.ZipFile(wheel).namelist()) == set()

    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", wheel, cwd=tmp_path)
    # Borrows the libraries, but not the .pth file that would lead back to the checkout.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(site.getsitepackages()[0])
    run(tmp_path / "venv/bin/toolkit", "train", "mipnerf_dyn", *TINY, cwd=tmp_path)
    assert show(tmp_path / "run")["status"] == "finished"
    assert str(tmp_path / "venv") in (tmp_path / "run" / "source.json").read_text()
