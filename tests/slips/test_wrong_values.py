"""What is recorded, restored and scored is what was trained."""

import json

import pytest
import safetensors.torch

from harness import files_of, long, rows, show


@pytest.mark.parametrize(
    "entry", [long("forgetful.average"), "forgetful.best_copy", long("forgetful.weights_in_the_optimizer")]
)
def test_eval_scores_what_training_scored(programs, entry):
    run = programs.train(entry)
    programs.toolkit("eval", "run")
    assert rows(run / "output" / "eval-step12")[0]["score"] == programs.result()[1]


def test_eval_keeps_the_mode_that_its_set_up_chose(programs):
    run = programs.train("mistaken.evaluation_mode")
    programs.toolkit("eval", "run")
    assert (rows(run)[-1]["training"], rows(run / "output" / "eval-step12")[0]["training"]) == (1, 0)


@pytest.mark.parametrize(("name", "rates"), [long("plain", [0.5, 0.5]), ("scheduled", [0.5**6, 0.5**7])])
def test_a_changed_rate_is_the_one_that_trains(programs, name, rates):
    run = programs.preempt(f"mistaken.{name}")
    programs.toolkit("resume", "run", "--allow-changes", "lr=0.5")
    assert [row["lr"] for row in rows(run)[5:7]] == rates


def test_a_changed_setting_reaches_tracked_and_carried_state_and_no_secret_does(programs):
    env = {"HUB_TOKEN": "hf_notARealToken123"}
    run = programs.train(
        "mistaken.settings_in_state", "+hf_token=${oc.env:HUB_TOKEN}", env=env | {"PREEMPT": "5"}, code=75
    )
    programs.toolkit("resume", "run", "--allow-changes", "lr=0.5", "steps=14", env=env)
    assert [rows(run)[5][name] for name in ("lr", "fixed", "count", "decaying")] == [0.5, 0.5, 6, 0.5]
    assert "hf_token" in json.dumps(json.loads((run / "checkpoints/step-00000014/training-state.json").read_text()))
    assert b"notAReal" not in b"".join(files_of(run).values())


def test_what_follows_a_break_under_a_bar_is_not_saved(programs):
    run = programs.train("mistaken.break_under", "+wrapper=bar")
    assert safetensors.torch.load_file(run / "checkpoints/step-00000005/model.safetensors")["0.weight"].all()


def test_nor_is_it_where_the_loops_end_goes_unseen(programs):
    assert "its iterator still open" in programs.stop_message("mistaken.break_under", "+wrapper=iter")
    assert show(programs.folder / "run")["checkpoints"] == []


def test_overflowing_statistics_stop_the_run_before_they_replace_a_checkpoint(programs):
    message = programs.stop_message("mistaken.overflowing_statistics", "checkpoint.every=2", "checkpoint.keep=1")
    assert "'model.0.running_var' holds" in message
    assert show(programs.folder / "run")["checkpoints"] == [4]
