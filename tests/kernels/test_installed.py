"""The stand-ins as users meet them, on operations that torch really refuses on CPUs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import rows, show, toolkit


@pytest.fixture
def programs(tmp_path):
    return shutil.copytree(Path(__file__).with_name("programs"), tmp_path / "programs")


def python(program, cwd):
    return subprocess.run([sys.executable, program], capture_output=True, text=True, cwd=cwd)


def test_a_stand_in_runs_only_where_torch_refuses_and_an_own_loop_gets_them(programs):
    done = python("own_loop.py", programs)
    assert done.stdout == "unpooled [0.0, 1.0, 0.0, 3.0]\n", done.stderr
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "warn_only=True" in done.stderr
    assert done.stderr.endswith(": quantized.resize_(4)\n")


def test_a_run_trains_through_a_stand_in_and_stops_at_the_line_that_has_none(programs):
    done = toolkit("train", "unpooling", "nproc=1", "run_dir=run", cwd=programs, code=2)
    losses = [row["loss"] for row in rows(programs / "run")]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
    assert "Traceback" not in done.output
    assert "quantized_resize_cpu_" in done.output
    assert "determinism.kernels=false" in done.output
    assert "unpooling.py:23: quantized.resize_(4)" in done.output


@pytest.mark.long
def test_a_script_gets_them_in_its_run_and_in_a_replay(programs):
    toolkit("run", "--run-dir", "run", "--", sys.executable, "script.py", cwd=programs)
    assert (programs / "unpooled.txt").read_text() == "[0.0, 1.0, 0.0, 3.0]"
    assert "Equal bits" in toolkit("verify", "run", cwd=programs).output


@pytest.mark.long
def test_a_run_with_tf32_is_exact_and_another_experiment(project):
    toolkit("train", "tricky", "nproc=1", "steps=3", "determinism.tf32=true", "run_dir=run", cwd=project)
    assert show(project / "run")["guarantee"] == "exact"
    assert "tf32" in toolkit("resume", "run", "steps=4", "determinism.tf32=false", cwd=project, code=2).output


@pytest.mark.long
def test_a_second_derivative_does_not_depend_on_earlier_micro_batches(programs):
    done = python("device_thread.py", programs)
    assert done.stdout.splitlines() == ["as torch starts: 2 gradients", "after the switches: 1 gradients"], done.stderr


def test_mkl_has_chosen_its_vector_kernels_before_threads_can_race_for_that(programs):
    done = python("vector_maths.py", programs)
    if done.stdout in ("unknown\n", "True True\n"):
        pytest.skip("this torch has no MKL that chooses in its first call")
    assert done.stdout == "False True\n", done.stderr
