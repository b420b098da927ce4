"""What verify chooses to replay, for histories that are written into a copy of a real run. No rank is started."""

import contextlib
import json
import shutil

import pytest

from toolkit.record.folder import RunFolder
from toolkit.record.logged import replay_mismatch
from toolkit.record.provenance import hardware
from toolkit.record.timings import measures_the_machine
from toolkit.replay import restore_check
from toolkit.replay.plan import describe_coverage, plan_window
from toolkit.replay.replayer import Layout, replaying

from harness import edit_json


@pytest.fixture
def replayer(reference, tmp_path):
    """The run has the checkpoints 80, 90 and 100. Each dict holds what sets one attempt apart."""
    with contextlib.ExitStack() as stack:

        def make(*attempts, last_step=100, overrides=(), **config):
            run = shutil.copytree(reference, tmp_path / "run")
            for step in (each for each in run.glob("checkpoints/step-*") if int(each.name[5:]) not in (80, 90, 100)):
                shutil.rmtree(step)
            edit_json(run / "hparams.json", lambda stored: stored.update(config))
            edit_json(
                run / "manifest.json",
                lambda stored: stored.update(
                    attempts=[stored["attempts"][0] | {"ended": None} | each for each in attempts]
                ),
            )
            for number in range(2, len(attempts) + 1):
                shutil.copy(run / "provenance/attempt-1.json", run / f"provenance/attempt-{number}.json")
            with (run / "metrics.jsonl").open("a") as file:
                file.writelines(json.dumps({"step": step}) + "\n" for step in range(101, last_step + 1))
            return stack.enter_context(replaying(RunFolder(run), list(overrides)))

        yield make


STOPPED = {"status": "interrupted"}


@pytest.mark.parametrize(
    ("attempts", "last_step", "expected", "missed"),
    [
        ([{}], 100, (90, 100, (95,), True), "steps 1 to 90"),
        ([{}], 5000, (100, 120, (110,), False), "the evaluation"),
        ([STOPPED], 104, (100, 104, (102,), False), "steps 1 to 100"),
        ([STOPPED, {"from_step": 9}], 100, (0, 100, (54,), True), None),
        ([STOPPED, {"from_step": 100}], 100, (0, 100, (50,), True), None),
        ([STOPPED, {"from_step": 700}], 5000, (100, 720, (400,), False), "721 to 5000"),
        ([STOPPED, {"from_step": 4000}], 5000, (100, 120, (110,), False), "the resume at step 4000"),
        ([STOPPED, STOPPED | {"from_step": 95}, {"from_step": 9}], 100, (0, 100, (54,), True), None),
        ([STOPPED, {"from_step": 80, "changes": ["lr"]}], 100, (90, 100, (95,), True), "the resume at step 80"),
        ([{}, {"from_step": 30, "extended": {"steps": [30, 100]}}], 100, (0, 100, (65,), True), None),
    ],
)
def test_the_window_crosses_a_resume_or_says_that_it_does_not(replayer, attempts, last_step, expected, missed):
    made = replayer(*attempts, last_step=last_step)
    window = plan_window(made, None, None, print)
    assert (window.first, window.last, window.restores, window.evaluates) == expected
    not_covered = describe_coverage(made, window)[1]
    assert any(missed in each for each in not_covered) if missed else not not_covered


@pytest.mark.parametrize(
    ("counts", "settings", "expected"),
    [
        ([1], {}, Layout(2, 2)),
        ([2], {"workers": 4}, Layout(1, 0)),
        ([1, 2], {}, Layout(3, 2)),
        ([64], {}, Layout(2, 2)),
        ([2], {"backend": "ddp"}, Layout(2, 2)),
        ([1], {"overrides": ["nproc=5"]}, Layout(5, 0)),
        ([3], {"overrides": ["workers=1"]}, Layout(3, 1)),
    ],
)
def test_the_layout_is_not_the_originals_even_on_one_core(replayer, monkeypatch, counts, settings, expected):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 1)
    made = replayer(*({"nproc": count, "from_step": 9 * place} for place, count in enumerate(counts)), **settings)
    assert plan_window(made, None, None, print).layout == expected


def test_on_one_gpu_only_the_workers_change(replayer, monkeypatch):
    made = replayer({})
    made.experiment.config["device"] = "cuda"
    monkeypatch.setattr(hardware, "torch_build", lambda: {"cuda": "13.0"})
    monkeypatch.setattr(hardware, "gpus", lambda: [{}])
    window = plan_window(made, None, None, print)
    assert window.layout == Layout(1, 2)
    assert "share_gpus=true" in describe_coverage(made, window)[1][0]


@pytest.mark.parametrize(("resumes", "expected"), [([], (90, 93, ())), ([90], (80, 83, ())), ([80, 90], (0, 6, (3,)))])
def test_a_restore_is_checked_where_the_original_had_none(replayer, resumes, expected):
    window = restore_check._window(replayer(*({"from_step": step} for step in [0, *resumes])))
    assert (window.first, window.last, window.restores) == expected


def test_only_plain_names_measure_the_machine():
    plain = ["seconds", "step_ms", "train/samples_per_sec", "peak_memory_mb", "world_size", "it/s", "result.elapsed"]
    others = [
        "error_rate",
        "time_error",
        "survival_time",
        "mae_ms",
        "memory_loss",
        "samples",
        "result.0",
        "reward_per_s",
    ]
    assert [name for name in plain + others if measures_the_machine(name)] == plain


def test_a_rank_judges_by_the_weights_and_without_them_by_the_losses():
    recorded = {"step": 1, "loss": 1, "lap": 1, "fingerprint": "a"}
    assert replay_mismatch(recorded, recorded | {"loss": 2, "lap": 2}) is None
    assert replay_mismatch(recorded, recorded | {"lap": 2, "fingerprint": "b"}) == "fingerprint was a, is b"
    assert replay_mismatch(recorded, {"step": 1, "loss": 2, "lap": 2}) == "loss was 1, is 2"
