"""Signals, restarts, hangs and bad numbers. tests/chaos has the random campaign."""

import signal

import pytest

from harness import assert_same_run, long, refused, rows, show, started, toolkit, wait_for_step, wait_until


def test_each_stop_signal_stops_all_ranks_at_one_step_with_one_save(project, reference):
    run = project / "run"
    arguments = (
        "train",
        "tricky",
        "nproc=3",
        "workers=1",
        "checkpoint.every=0",
        "checkpoint.best_metric=null",
        "run_dir=run",
    )
    toolkit(*arguments, cwd=project, env={"FAULT": "SIGUSR1 7 2"}, code=75)
    assert (show(run)["status"], show(run)["step"], show(run)["checkpoints"]) == ("interrupted", 7, [7])
    with started(*arguments, cwd=project) as process:
        wait_for_step(run, 10, process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 75
    assert show(run)["checkpoints"] == [7, show(run)["step"]]
    toolkit("resume", "run", "nproc=1", cwd=project)
    assert_same_run(run, reference)


def test_a_second_ctrl_c_stops_at_once(project):
    with started("train", "tricky", "nproc=2", "run_dir=run", cwd=project, env={"FAULT": "hang 2 1"}) as process:
        wait_until((project / "run" / "output" / "hanging1").exists, process)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in (project / "run" / "logs" / "launcher.log").read_text(), process)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 75
    assert (show(project / "run")["status"], show(project / "run")["checkpoints"]) == ("interrupted", [])


def test_max_restarts_goes_on_from_the_last_checkpoint(project, short_reference):
    env = {"FAULT": "SIGKILL 38 1", "FAULT_ONCE": str(project / ".struck")}
    done = toolkit("train", "tricky", "steps=40", "nproc=2", "max_restarts=2", "run_dir=run", cwd=project, env=env)
    assert "Restart 1 of 2" in done.stderr
    assert [(each["status"], each["from_step"]) for each in show(project / "run")["attempts"]] == [
        ("failed", 0),
        ("finished", 30),
    ]
    assert_same_run(project / "run", short_reference)


def test_a_hang_ends_the_job_with_every_ranks_stack(project):
    done = toolkit(
        "train", "tricky", "nproc=2", "timeout=6", "run_dir=run", cwd=project, env={"FAULT": "hang 2 1"}, code=1
    )
    assert "raise timeout" in done.stderr
    assert "in misbehave" in (project / "run" / "logs" / "rank1.log").read_text()
    assert "in gather" in (project / "run" / "logs" / "rank0.log").read_text()


def test_long_preparation_is_no_hang(project):
    toolkit(
        "train",
        "checks",
        "entry=checks.mapping",
        "nproc=2",
        "timeout=5",
        "+preparation=6",
        "run_dir=run",
        cwd=project,
    )
    assert show(project / "run")["status"] == "finished"


def test_a_non_finite_loss_stops_the_run_before_it_replaces_a_checkpoint(project):
    arguments = (
        "train",
        "checks",
        "case=diverges",
        "checkpoint.every=1",
        "checkpoint.keep=1",
        "max_restarts=3",
        "run_dir=run",
    )
    assert "is nan in its update 5" in refused(*arguments, cwd=project)
    assert (show(project / "run")["checkpoints"], len(show(project / "run")["attempts"])) == ([4], 1)


def test_checkpoints_can_be_timed_by_the_clock(project):
    toolkit(
        "train",
        "checks",
        "checkpoint.every=0",
        "checkpoint.minutes=1e-9",
        "checkpoint.keep=9",
        "run_dir=run",
        cwd=project,
    )
    assert show(project / "run")["checkpoints"] == [row["step"] for row in rows(project / "run")]


@pytest.mark.parametrize("point", [long("open"), "os.rename", long("shutil.rmtree")])
def test_a_kill_inside_a_save_costs_no_checkpoint(project, short_reference, point):
    """While a file is written, just before the rename that commits, and while an old checkpoint is removed."""
    arguments = ("train", "tricky", "nproc=1", "checkpoint.keep=1", "checkpoint.best_metric=null", "run_dir=run")
    arguments += ("steps=40",)
    toolkit(*arguments, cwd=project, env={"KILL_IN_SAVE": f"{point} 20"}, code=1)
    assert list(project.glob("run/checkpoints/.partial-20"))
    assert "damaged" not in toolkit(*arguments, cwd=project).output
    assert show(project / "run")["attempts"][1]["from_step"] == (30 if point == "shutil.rmtree" else 10)
    assert_same_run(project / "run", short_reference)
