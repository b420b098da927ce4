"""Runs that move to an emulated Arm."""

from functools import partial

import pytest

import arm
from harness import assert_same_run, show, toolkit

pytestmark = [pytest.mark.long, arm.needed]


@pytest.fixture
def on_arm(once, programs):
    return partial(arm.toolkit, once, cwd=programs)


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
    on_arm("verify", run, "--tolerance", "1e-4", "--unprotected")  # the emulator has no sandbox
    (finding,) = show(run)["verified"]
    assert (finding["outcome"], finding["not_as_recorded"]) == ("within_tolerance", ["machine"])
    assert finding["relative_difference"] > 0


def test_a_move_to_arm_without_a_later_step_is_checked_by_a_replay(copy_of, trained, on_arm):
    run = copy_of("arithmetic=portable", KILL_AT="9")
    assert "Checking that this machine gives the recorded bits" in on_arm("resume", run, "--unprotected")
    assert_same_run(run, trained("arithmetic=portable"))
