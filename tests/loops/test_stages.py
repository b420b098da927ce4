"""Several `run.steps` loops in one program."""

import json
import shutil

import pytest

from harness import assert_same_run, long, rows, show

SEEN = [1, 2, 3, 4, 5, 1, 2, 3, 4, 1, 2, 3, 4]


def result(run):
    return json.loads((run / "result.json").read_text())


def stored(run):
    return sorted(int(each.name.removeprefix("step-")) for each in run.glob("checkpoints/step-*"))


@pytest.mark.parametrize(
    ("backend", "kills"), [("exact", [8]), long("exact", [4, 6, 10, 12]), long("fsdp", [6, 8, 12])]
)
def test_a_resume_into_any_loop_gives_one_digest(loops, backend, kills):
    run = loops.through_kills("staged.awkward", kills, f"backend={backend}")
    assert result(run) == SEEN
    assert [row.get("loop") for row in rows(run)] == [None] * 5 + [3] * 4 + [4] * 4
    assert (rows(run)[4]["best"], len({row["draw"] for row in rows(run) if "draw" in row})) == (2, 3)
    assert stored(run) == [2, 5, 8, 9, 12, 13]
    assert (show(run)["best"]["step"], show(run)["best_checkpoint"]) == (12, 12)
    assert "loop-1.model/0.weight" in (run / "checkpoints/step-00000013/digests.json").read_text()
    assert (run / "logs/rank0.log").read_text().count("between the loops") == 1 + (6 in kills)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["exact", "fsdp"])
@pytest.mark.parametrize(("marker", "kills"), [("def train(model", [8, 15]), ("for fold in", [9, 13])])
def test_the_manuals_recipes_give_one_digest(loops, marker, kills, backend):
    run = loops.through_kills(loops.recipe(marker), kills, f"backend={backend}")
    assert rows(run)[-1]["loss"] < 0.7 * rows(run)[0]["loss"]
    assert "Verified" in loops.toolkit("verify", run).output


@pytest.mark.long
def test_replays_begin_and_end_at_any_step(loops):
    run = loops.train("staged.awkward")
    for window in (
        ["--from", "start"],
        ["--from", "2", "--steps", "3"],
        ["--from", "5"],
        ["--from", "8", "--steps", "1"],
    ):
        assert "Verified" in loops.toolkit("verify", run, *window).output
    loops.toolkit("reproduce", run, "nproc=2", "--run-dir", "copy")
    assert_same_run(loops.folder / "copy", run)
    metrics = run / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"best": 2', '"best": 3'))
    assert "best was 3, is 2" in loops.toolkit("verify", run, "--from", "2", "--steps", "3", code=1).output


@pytest.mark.long
def test_an_evaluation_runs_the_code_after_each_loop_and_needs_one_checkpoint(loops):
    run = loops.train("staged.awkward")
    assert "is of loop 3" in loops.toolkit("eval", run, "--checkpoint", "8").output
    assert [(row["step"], row.get("seen")) for row in rows(run / "output/eval-step8")] == [
        (5, None),
        (8, str(SEEN[:8])),
    ]
    for step in stored(run)[:-1]:
        shutil.rmtree(run / f"checkpoints/step-{step:08d}")
    loops.toolkit("eval", run)
    evaluated = rows(run / "output/eval-step13")
    assert [row["step"] for row in evaluated] == [5, 9, 13]
    assert all(row.items() <= rows(run)[row["step"] - 1].items() for row in evaluated)


@pytest.mark.long
def test_a_branch_takes_new_settings_into_later_loops_also_through_a_kill(loops):
    run = loops.train("staged.awkward", "+lr=0.01", "+steps=4")
    loops.toolkit("branch", run, "--step", "8", "run_dir=same")
    assert show(loops.folder / "same")["digest"] == show(run)["digest"]
    for step in (5, 8):
        branch = ("branch", run, "--step", step, "lr=0.02", "steps=6")
        loops.toolkit(*branch, f"run_dir=straight{step}")
        loops.toolkit(*branch, f"run_dir=killed{step}", env={"KILL_AT": "11"}, code=1)
        loops.toolkit("resume", killed := loops.folder / f"killed{step}", "nproc=2")
        assert_same_run(killed, loops.folder / f"straight{step}")
        assert (len(rows(killed)), rows(killed)[step]["lr"]) == (17, 0.02 / 2**step)
    assert "Verified" in loops.toolkit("verify", killed).output


@pytest.mark.long
def test_raising_steps_extends_only_the_last_loop(loops):
    run = loops.train("staged.awkward", "+steps=4")
    assert "Loop 3 is over, so it keeps its 4 steps" in loops.toolkit("resume", run, "steps=6").output
    assert result(run) == [*SEEN, 5, 6]
    assert "Verified" in loops.toolkit("verify", run, "--from", "start").output


@pytest.mark.long
def test_the_time_limit_stops_between_loops_and_a_resume_must_reach_its_loop(loops):
    run = loops.train("staged.single_steps", "max_minutes=1e-6", code=75)
    loops.toolkit("resume", run, code=75)
    assert len(rows(run)) == 2
    assert (
        "is of loop 2, but the experiment returned" in loops.toolkit("resume", run, env={"LOOPS": "1"}, code=2).output
    )
    loops.toolkit("resume", run)
    assert_same_run(run, loops.train("staged.single_steps", into="straight"))


@pytest.mark.long
def test_mistakes_are_named(loops):
    assert "Loops cannot be nested" in loops.refused("staged.nested")
    assert "has taken the name 'model'" in loops.refused("staged.replaced")
    assert "kept 'mean' for an earlier loop" in loops.refused("staged.kept_twice")
    for backend in ("exact", "fsdp"):
        assert "The ranks' weights differ" in loops.refused("staged.edited_alone", "nproc=2", f"backend={backend}")
    parent = loops.train("staged.single_steps")
    assert "which is made after a run.steps loop" in loops.refused("staged.replaced", f"init_from={parent}")


@pytest.mark.long
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_resumes_into_a_later_loop(loops, stage):
    pytest.importorskip("deepspeed")
    settings = (loops.recipe("def train(model"), "nproc=2", "backend=deepspeed", f"deepspeed.stage={stage}")
    straight = loops.train(*settings, into="straight")
    run = loops.train(*settings, env={"KILL_AT": "15"}, code=1)
    loops.toolkit("resume", run)
    assert (rows(run), show(run)["digest"]) == (rows(straight), show(straight)["digest"])
    assert rows(run)[-1]["loss"] < 0.5 * rows(run)[10]["loss"]


@pytest.mark.long
def test_a_resume_is_refused_if_the_code_between_loops_reads_a_file_that_a_later_loop_rewrote(loops):
    run = loops.train("staged.one_file_for_all", "+file=best.pt", env={"KILL_AT": "10"}, code=1)
    assert "after loop 1 came to another result: fingerprint" in loops.toolkit("resume", run, code=2).output
    straight = loops.train("staged.one_file_for_all", "+file=bestN.pt", into="straight")
    run = loops.train("staged.one_file_for_all", "+file=bestN.pt", into="own", env={"KILL_AT": "10"}, code=1)
    loops.toolkit("resume", run)
    assert_same_run(run, straight)


@pytest.mark.long
def test_an_archive_of_the_last_checkpoint_evaluates_all_loops(loops):
    run = loops.train("staged.awkward")
    loops.toolkit("pack", run, "--checkpoint", "last", "-o", "run.zip")
    assert "seen" in loops.toolkit("eval", "run.zip").output
