"""How often the clock asks for a checkpoint."""

import pytest

from toolkit.core.checkpoint.pace import Pace

from harness import assert_same_run, show, toolkit

HURRIED = """
import os, time, tricky
from toolkit.core.checkpoint import pace

pace.SHORTEST_SECONDS, pace._SHARE_FOR_SAVES = 0, 1e9

def await_the_first(run, moment, misbehave=tricky.misbehave):
    while moment == 2 and "FAULT" in os.environ and not any(run.dir.glob("checkpoints/step-*")):
        time.sleep(0.01)
    misbehave(run, moment)

def main(run):
    tricky.misbehave = await_the_first
    tricky.main(run)
"""


def saves(minutes, seconds, pause=0.0, write=1, write_costs=0.0):
    """When the interim and the regular ones begin, in a loop whose steps take a second."""
    now, write_ends, interim, regular = 0.0, None, [], []
    pace = Pace(minutes, lambda: now)
    while (now := now + 1) <= seconds:
        if write_ends and now >= write_ends:
            pace.write_ended(write_costs)
            write_ends = None
        if (is_regular := pace.regular_is_due()) or pace.interim_is_due():
            (regular if is_regular else interim).append(round(now))
            pace.save_began(is_interim=not is_regular)
            now += pause
            pace.loop_went_on()
            write_ends = now + write
    return interim, regular


def test_a_cheap_save_comes_each_minute_and_a_regular_one_each_quarter_of_an_hour():
    assert saves("auto", 200) == ([61, 122, 183], [])
    assert saves("auto", 2000)[1] == saves(15, 2000)[1] == [901, 1802]


@pytest.mark.parametrize(("pause", "write_costs"), [(2, 0), (0, 2), (1, 1)])
def test_a_dear_save_is_put_off_until_it_costs_a_hundredth(pause, write_costs):
    assert saves("auto", 500, pause, write_costs=write_costs) == ([61, 262, 463], [])


def test_however_dear_it_comes_after_a_quarter_of_an_hour():
    assert saves("auto", 2000, pause=60) == ([61], [901, 1802])


def test_the_loop_never_waits_for_a_slow_disk():
    assert saves("auto", 400, write=150) == ([61, 211, 361], [])


def test_a_number_is_a_fixed_period_and_null_is_none():
    assert saves(2, 400, pause=30) == ([], [121, 242, 363])
    assert saves(None, 2000) == ([], [])


@pytest.mark.long
@pytest.mark.parametrize("backend", ["exact", "fsdp"])
def test_interim_checkpoints_change_no_bit_and_leave_the_usual_ones(project, reference, backend):
    (project / "hurried.py").write_text(HURRIED)
    train = ("train", "tricky", "entry=hurried.main", "nproc=2", f"backend={backend}", "checkpoint.every=60")
    toolkit(*train, "run_dir=run", cwd=project, env={"FAULT": "SIGKILL 24 1"}, code=1)
    assert show(project / "run")["checkpoints"], "no other save is due before step 25"
    assert "Resuming from step" in toolkit("resume", "run", cwd=project).output
    assert_same_run(project / "run", reference)
    toolkit(*train, "run_dir=plain", "checkpoint.minutes=null", cwd=project)
    assert show(project / "run")["checkpoints"] == show(project / "plain")["checkpoints"]
    toolkit("verify", "run", cwd=project)
