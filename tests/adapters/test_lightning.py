"""`toolkit.lightning`, against Lightning's own Trainer and against itself on other ranks."""

import os
import subprocess
import sys

import pytest
import torch
from adapters.results import assert_same_weights, refusal, result

from harness import assert_same_run, code_block, files_of, long, refused, rows, show, toolkit

PRELOAD = ("lightning", "torchmetrics.classification")


@pytest.mark.parametrize("case", ["plain", "ragged", long("limits"), long("batch_hooks"), long("stream")])
def test_weights_metrics_and_hooks_are_lightnings(train, case):
    found = result(train("lit.beside_lightning", f"case={case}"))
    ours, theirs = found["ours"], found["theirs"]
    assert_same_weights(ours, theirs)
    assert ours["metrics"] == pytest.approx(theirs["metrics"], abs=1e-5)
    assert ours["hooks"] == theirs["hooks"]


@pytest.mark.long
def test_declared_devices_give_the_weights_of_lightnings_ddp(programs, train):
    subprocess.run([sys.executable, "lit.py"], cwd=programs, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    ours = torch.tensor(result(train("lit.on_two_devices", "nproc=3")))
    assert (ours - torch.load(programs / "ddp.pt")).abs().max() < 1e-6


@pytest.mark.long
@pytest.mark.parametrize(("case", "metric"), [("monitored", "forked"), ("plain", "val/loss")])
def test_the_best_weights_predictions_and_saved_file_are_lightnings(train, case, metric):
    found = result(train("lit.after_the_fit", f"case={case}", f"checkpoint.best_metric={metric}"))
    assert found["ours"] == pytest.approx(found["theirs"], abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("case=option", "A hook has changed trainer.accumulate_grad_batches"),
        ("case=monitor checkpoint.best_metric=lost", "monitors 'lost', which was not logged"),
        ("case=interval", "has every_n_epochs"),
        ("case=stream", "ExponentialLR goes by epochs, but the stream has no length"),
        ("case=path", "best_model_path is no file"),
        ("case=log_in_a_step", "call it afterwards.\n  lit.py:"),
        ("case=twice", "fit came a second time"),
    ],
)
def test_what_would_give_another_result_than_lightning_is_named(programs, overrides, cause):
    assert cause in refused(
        "train", "base.yaml", "entry=lit.mistaken", *overrides.split(), cwd=programs, preload=PRELOAD
    )


def test_a_stop_quotes_the_modules_step(programs):
    said = refused("train", "base.yaml", "entry=lit.by_chance", "nproc=1", cwd=programs, preload=PRELOAD)
    assert "gave two results" in said
    assert ": def training_step(" in said


def test_a_use_of_the_absent_logger_gets_its_line_and_a_remedy(programs):
    train = "train", "base.yaml", "entry=lit.mistaken", "case=logger", "nproc=1"
    said = toolkit(*train, cwd=programs, preload=PRELOAD, code=1).stderr
    assert "module.logger.experiment.add_image" in said
    assert "give it to self.trainer.run.log at the epoch's end" in said


@pytest.fixture(scope="module")
def straight(train):
    return train("lit.noisy", "nproc=1")


def test_one_digest_on_three_ranks_and_through_a_kill_that_early_stopping_counts_across(train, straight):
    last = show(straight)["step"]
    assert last < 30 * 4, "it did not stop early"
    run = train("lit.noisy", "nproc=3", "checkpoint.every=1", fault={"KILL": str(last - 1)}, resume=["nproc=2"])
    assert_same_run(run, straight)
    assert result(run) == result(straight)
    assert files_of(run / "pictures") == files_of(straight / "pictures") != {}


def test_the_test_uses_the_best_weights_as_eval_does(programs, straight):
    losses = [row["val/loss"] for row in rows(straight) if "val/loss" in row]
    assert min(losses) < losses[-1]
    toolkit("eval", straight, cwd=programs, preload=PRELOAD)
    (evaluated,) = straight.glob("output/*/metrics.jsonl")
    row = rows(evaluated.parent)[-1]
    assert (
        row["val/margin"] == next(each for each in rows(straight) if each.get("val/loss") == min(losses))["val/margin"]
    )
    assert row["test/loss/dataloader_idx_1"] == result(straight)["test/loss/dataloader_idx_1"]


@pytest.mark.long
@pytest.mark.parametrize("override", ["workers=2", "backend=fsdp"])
def test_one_digest_through_a_stop(train, straight, override):
    assert_same_run(train("lit.noisy", "nproc=2", override, fault={"STOP": "6"}), straight)


@pytest.mark.long
@pytest.mark.parametrize("order", ["weighted", "stream"])
def test_samplers_and_streams_give_one_digest(train, order):
    run = train("lit.noisy", f"case={order}", "nproc=3", fault={"STOP": "6"}, resume=["nproc=2"])
    assert_same_run(run, train("lit.noisy", f"case={order}", "nproc=1"))


@pytest.mark.long
def test_a_run_that_ends_on_its_best_weights_verifies(programs, straight):
    toolkit("verify", straight, cwd=programs, preload=PRELOAD)


def test_all_that_cannot_be_honoured_is_named_before_the_first_step(programs):
    message = refusal(programs, "lit.refused", PRELOAD)
    for part in (
        *("Meddling.on_before_optimizer_step", "Peeking.on_after_backward", "StochasticWeightAveraging"),
        *("checkpoint.best_metric=val/f1 checkpoint.best_mode=min", "needs precision=bf16", "devices=-1"),
        *("max_epoch is no option", "overfit_batches=2", "max_steps='9'"),
    ):
        assert part in message


@pytest.mark.long
def test_the_manuals_example_learns(tmp_path):
    (tmp_path / "digits.py").write_text(code_block("docs/guides/lightning.md", "class Points"))
    (tmp_path / "digits.yaml").write_text("entry: digits.main\nrun_dir: run\nnproc: 2\ntensorboard: false\n")
    output = toolkit("train", "digits.yaml", cwd=tmp_path, preload=PRELOAD).output
    assert output.count("A step takes 64 samples") == 1
    assert result(tmp_path / "run")["val/acc"] > 0.8
