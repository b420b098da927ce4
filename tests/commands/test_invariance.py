"""One digest, whatever the ranks, the workers and the crashes."""

import pytest
import safetensors.torch
import torch

from harness import FRESH, assert_same_run, copy_as_if_killed, kill_9, long, rows, show, started, toolkit, wait_until


def test_each_step_has_one_row_and_the_model_learns(reference):
    logged = rows(reference)
    assert [row["step"] for row in logged] == list(range(101))
    assert len({row["fingerprint"] for row in logged[1:]}) == 100
    assert logged[100]["val/loss"] < 0.5 * logged[1]["loss"]


def test_an_untouched_parameter_is_spared_weight_decay(reference):
    weights = safetensors.torch.load_file(reference / "checkpoints" / "step-00000100" / "model.safetensors")
    assert torch.equal(weights["unused"], torch.ones(3))
    assert weights["body.1.num_batches_tracked"] == 100


@pytest.mark.parametrize(("nproc", "workers"), [(3, 2), long(1, 2), long(2, 0), long(4, 0)])
def test_ranks_and_workers_change_nothing(project, short_reference, nproc, workers):
    toolkit("train", "tricky", "steps=40", f"nproc={nproc}", f"workers={workers}", "run_dir=run", cwd=project)
    assert_same_run(project / "run", short_reference)


def test_new_interpreters_give_the_bits_of_the_forks_that_other_tests_use(project, reference):
    copy_as_if_killed(reference, project / "run")
    toolkit("resume", "run", "nproc=2", cwd=project, env=FRESH)
    assert_same_run(project / "run", reference)


def test_more_ranks_than_micro_batches(project):
    for nproc in (1, 5):
        toolkit("train", "tricky", "steps=12", "batch_size=12", f"nproc={nproc}", f"run_dir={nproc}", cwd=project)
    assert_same_run(project / "5", project / "1")


def test_another_seed_gives_other_bits(project, reference):
    toolkit("train", "tricky", "seed=1", "steps=1", "nproc=1", "run_dir=run", cwd=project)
    assert rows(project / "run")[1]["ids"] != rows(reference)[1]["ids"]
    assert rows(project / "run")[1]["draws"] != rows(reference)[1]["draws"]


def test_kills_and_resumes_on_other_rank_counts(project, reference):
    """An epoch is five steps: the resumes start one step before its end, on it, and one step after."""
    run = project / "run"
    arguments = ("train", "tricky", "nproc=4", "workers=2", "run_dir=run", "checkpoint.every=19")
    with started(*arguments, cwd=project, env={"FAULT": "hang 24 1"}) as process:
        wait_until(lambda: (run / "output" / "hanging1").exists() and show(run)["checkpoints"], process)
        assert show(run)["status"] == "running"
        kill_9(process)
    assert show(run)["status"] == "interrupted"
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 24, "lo')

    stop = {"FAULT": "SIGTERM 40 2"}
    toolkit("resume", "run", "nproc=3", "workers=0", "checkpoint.every=61", cwd=project, env=stop, code=75)
    died = toolkit("resume", "run", "nproc=2", cwd=project, env={"FAULT": "SIGKILL 73 1"}, code=1)
    assert "Rank 1 was killed by signal 9" in died.stderr
    moved = run.rename(project / "moved")
    toolkit("resume", "moved", "nproc=1", cwd=project, env={"FAULT": "SIGKILL after 0"}, code=1)
    toolkit("train", "tricky", "nproc=2", "run_dir=moved", cwd=project)
    assert [attempt["from_step"] for attempt in show(moved)["attempts"]] == [0, 19, 40, 61, 100]
    assert_same_run(moved, reference)


@pytest.mark.long
def test_previews_curricula_and_shared_gradients_stay_exact(project):
    for name, layout in (("one", ["nproc=1"]), ("three", ["nproc=3", "workers=1"])):
        toolkit("train", "checks", "entry=checks.habits", *layout, f"run_dir={name}", cwd=project)
    assert_same_run(project / "three", project / "one")
