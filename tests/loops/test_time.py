"""`max_minutes` and `run.broadcast`."""

import pytest

from harness import assert_same_run, long, rows, show


@pytest.mark.parametrize("backend", ["exact", long("fsdp")])
def test_a_run_that_pauses_in_time_and_acts_on_rank_zeros_values_has_one_digest(loops, backend):
    straight = loops.train("timed.without_a_clock", into="straight")
    run = loops.train("timed.without_a_clock", "nproc=2", f"backend={backend}", "max_minutes=1e-6", code=75)
    assert (show(run)["status"], len(rows(run))) == ("interrupted", 1)
    assert "since max_minutes=1e-06 are over" in (run / "logs/launcher.log").read_text()
    loops.toolkit("resume", run, "max_minutes=60", env={"KILL_AT": "5"}, code=1)
    loops.toolkit("resume", run, "nproc=3")
    assert_same_run(run, straight)
    assert [row["lr"] for row in rows(run)[1:]] == pytest.approx([0.01 / step for step in range(1, 7)])
    assert not (run / "broadcasts.jsonl").exists()


@pytest.mark.long
def test_the_limit_stops_neither_a_last_step_nor_a_replay(loops):
    run = loops.train("timed.two_steps", "max_minutes=1e-6", code=75)
    loops.toolkit("resume", run)
    assert "Reproduced" in loops.toolkit("reproduce", run).output


@pytest.mark.long
def test_a_loop_that_ends_by_the_clock_is_recorded_and_verifies(loops):
    run = loops.train(loops.recipe("time.time() > limit):"), "nproc=2", "checkpoint.every=50")
    assert (show(run)["status"], show(run)["guarantee"]) == ("finished", "recorded")
    assert "if run.broadcast(time.time() > limit):" in (run / "logs/launcher.log").read_text()
    assert "Verified" in loops.toolkit("verify", run).output


@pytest.mark.long
@pytest.mark.parametrize("backend", ["exact", "fsdp"])
def test_a_resume_and_a_replay_get_the_values_that_the_clock_gave(loops, backend):
    run = loops.train("timed.rate_by_the_clock", "nproc=2", f"backend={backend}", "max_minutes=1e-6", code=75)
    loops.toolkit("resume", run, "max_minutes=null", env={"KILL_AT": "6"}, code=1)
    before = rows(run)
    loops.toolkit("resume", run, "nproc=3")
    assert (rows(run)[:5], len({row["lr"] for row in rows(run)})) == (before, 8)
    loops.toolkit("reproduce", run, "nproc=1", "--run-dir", "copy")
    copy = loops.folder / "copy"
    assert (show(copy)["digest"], show(copy)["guarantee"]) == (show(run)["digest"], "recorded")
    assert (copy / "broadcasts.jsonl").read_text() == (run / "broadcasts.jsonl").read_text()


@pytest.mark.long
def test_mistakes_are_named(loops):
    message = loops.refused("timed.breaks_alone", "nproc=2")
    assert "rank 1 is at a break in step 1" in message
    assert "run.broadcast" in message
    assert "cannot send its value: it holds object" in loops.refused("timed.sends_an_object")
    assert "max_minutes" in loops.refused("timed.two_steps", "max_minutes=0")
