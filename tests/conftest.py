import compileall
import fcntl
import gc
import os
import shutil
import subprocess
import sys

import pytest

from toolkit.record.provenance.hardware import usable_cores
from toolkit.system.linux import shared_library

# Or device=auto would take this machine's cards, and refuse more ranks than that. xdist's workers inherit the choice.
if shared_library("libcuda.so.1") and "--device=cuda" not in sys.argv and "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

pytest.register_assert_rewrite("harness")

import preloaded  # noqa: E402
from harness import ROOT, copy_project, toolkit  # noqa: E402


def pytest_sessionstart():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # no test may use the role of the machine that it runs on
    # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile toolkit again.
    compileall.compile_dir(ROOT / "toolkit", quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and transformers. The garbage collector would walk their objects again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since the tests often wait for their ranks."""
    return usable_cores() + 1


@pytest.fixture
def project(tmp_path):
    """A user's project, in a path with a space and an accent."""
    return copy_project(tmp_path)


@pytest.fixture(scope="module")
def programs(request, tmp_path_factory):
    """A copy of the folder `project` beside the test file, which that file's tests share."""
    project, ignored = request.path.with_name("project"), shutil.ignore_patterns("__pycache__")
    return shutil.copytree(project, tmp_path_factory.mktemp(project.parent.name) / "project", ignore=ignored)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, fill)` is a folder that `fill` has filled. All files and xdist's workers share it, to read."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "once"
    shared.mkdir(exist_ok=True)

    def filled(name, fill):
        folder, done = shared / name, shared / f"{name}.done"
        with (shared / f"{name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder

    return filled


def tricky_run(once, steps):
    def train(folder):
        toolkit("train", "tricky", "nproc=1", f"steps={steps}", "run_dir=run", cwd=copy_project(folder))

    return next(once(f"tricky-{steps}", train).glob("*/run"))


@pytest.fixture(scope="session")
def reference(once):
    """The folder of `tricky`, trained straight through on one rank. Copy it before changing it."""
    return tricky_run(once, 100)


@pytest.fixture(scope="session")
def short_reference(once):
    """The same with steps=40."""
    return tricky_run(once, 40)


@pytest.fixture
def forked_ranks(monkeypatch):
    """For a test that calls the launcher's code itself: its ranks start as quickly as those of `toolkit()`."""
    monkeypatch.setattr(subprocess, "Popen", preloaded.Popen)
