"""On a real other architecture, with another torch and numpy: an emulated 64-bit Arm."""

import compileall
import os
import shutil
import subprocess
import sys

import pytest

from toolkit.record.provenance.toolkit_code import installed_files

from harness import SHARED, assert_same_run, show, toolkit

ARM_PYTHON = SHARED / "tools" / "arm-python"
pytestmark = [pytest.mark.long, pytest.mark.skipif(not ARM_PYTHON.exists(), reason="needs ../shared/tools/arm-python")]


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory, programs):
    site = tmp_path_factory.mktemp("arm")
    for name, path in installed_files().items():
        (site / "toolkit" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, site / "toolkit" / name)
    compileall.compile_dir(site, quiet=2)
    if subprocess.run([ARM_PYTHON, "-c", "import xxhash"], capture_output=True).returncode:
        wheel = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_aarch64", "xxhash"]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, *wheel], check=True
        )

    def command(*arguments):
        words = [ARM_PYTHON, "-P", "-m", "toolkit", *arguments]
        env = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(words, cwd=programs, env=env, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return command


def test_a_run_that_is_killed_here_is_resumed_on_arm_and_verified_here_again(copy_of, trained, programs, on_arm):
    run = copy_of("arithmetic=portable", KILL_AT="7")
    assert (show(run)["step"], show(run)["checkpoints"]) == (6, [4])
    assert "is aarch64" in on_arm("resume", run)
    assert_same_run(run, trained("arithmetic=portable"))
    said = toolkit("verify", run, cwd=programs).stdout
    assert "the resume at step 4, run straight through" in said
    assert (show(run)["guarantee"], show(run)["verified"][0]["outcome"]) == ("exact", "equal")


def test_a_native_run_comes_close_on_arm(copy_of, on_arm):
    run = copy_of()
    on_arm("verify", run, "--tolerance", "1e-4")
    (finding,) = show(run)["verified"]
    assert (finding["outcome"], finding["not_as_recorded"]) == ("within_tolerance", ["machine"])
    assert finding["relative_difference"] > 0
