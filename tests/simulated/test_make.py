"""`make test-gpu` with a Python that has no toolkit, as on a machine that a checkout was copied to."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from harness import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def make(folder, but, *arguments):
    """With a Python that has all of our packages, `but` those whose names start so."""
    venv.create(folder / "own", symlinks=True)
    (packages,) = folder.glob("own/lib/*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not each.name.startswith(("toolkit", "__editable__", *but)):
            (packages / each.name).symlink_to(each)
    command = ["make", "test-gpu", "RUNTIME=local", f"PYTHON={folder}/own/bin/python", *arguments]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "MAKE", "PYTHON"))
    }
    return subprocess.run(command, cwd=folder / "checkout", env=environment, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    for name in ("toolkit", "cfgs", "tests"):
        ignored = shutil.ignore_patterns("__pycache__", "stored")
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name, ignore=ignored)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / "checkout")
    return tmp_path


def test_it_says_how_to_bring_what_is_missing(folder):
    done = make(folder, ["hydra", "pytest"])
    assert "lacks hydra-core, pytest, pytest-xdist. " in done.stderr
    assert "make wheels FOR={}.{}".format(*sys.version_info) in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.long
def test_it_ends_with_a_report_of_each_outcome(folder):
    claim = 'def test_scarce_luck():\n    """Luck holds."""\n    assert False\n'
    (folder / "checkout/tests/gpu/test_luck.py").write_text(claim)
    done = make(folder, [], "ARGS=--device=sim --cards=1 -k 'scarce or compiling or step_times'")
    report = (folder / "checkout/build/gpu-report.txt").read_text()
    assert done.returncode
    assert report in done.stdout
    outcomes = {line.split(" s  ")[1].split()[1]: line.split()[0] for line in report.splitlines() if " s  " in line}
    assert outcomes == {"holds": "FAILED", "compiled": "skipped", "convolution": "passed", "can": "passed"}
    assert all(words in report for words in ("1 simulated on the CPU", "by hand", "2 passed, 1 failed, 1 skipped"))
    assert str(folder) not in report
