"""`verify --tolerance` measures how close another machine comes, and claims no more than that."""

import re
import sys

import pytest

from toolkit.record.folder import RunFolder
from toolkit.replay.replayer import replaying
from toolkit.replay.tolerance import plan_windows

from harness import refused, show, toolkit
from machines import OLD_PROCESSOR, made_elsewhere


def sizes_in(said):
    (line,) = re.findall("Relative differences: (.*)", said)
    return {name: float(size) for name, _, size in (each.rpartition(" ") for each in line.split(", "))}


def test_it_passes_within_the_tolerance_fails_beyond_it_and_never_moves_the_guarantee(copy_of, programs):
    run, replay = copy_of(), {"cwd": programs, "env": {"DRIFT": "formula", "BY": "1e-5"}}
    said = toolkit("verify", run, "--tolerance", "1e-3", **replay).stdout
    sizes = sizes_in(said)
    assert sizes.keys() == {"loss", "result.score", "weights", "optimizer state"}
    assert all(1e-8 < size < 1e-3 for size in sizes.values())
    assert "Equal bits" not in said
    assert "no proof of equal bits" in said

    # The weights alone would pass this.
    said = toolkit("verify", run, "--tolerance", 2 * sizes["weights"], "--ignore", "*", **replay, code=1).stdout
    assert "the record's optimizer state and the replay's differ by" in said
    within, beyond = show(run)["verified"]
    assert (within["outcome"], within["tolerance"], beyond["outcome"]) == ("within_tolerance", 1e-3, "beyond_tolerance")
    assert within["relative_difference"] == pytest.approx(max(sizes.values()), rel=0.06)
    assert show(run)["guarantee"] == "exact"
    assert "0.001 allowed" in toolkit("show", run, cwd=programs).stdout


BIAS_BEFORE_A_NORM = """\
import os, torch

def main(run):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 4))
    learner = run.learner("model", model, lambda params: torch.optim.Adam(params, 0.01))
    data, scale = run.loader(torch.randn(64, 4), 16), float(os.environ.get("ROUNDING", 1))
    extra = float(os.environ.get("EXTRA", 0))
    for _ in run.steps(8):
        run.log(learner.update(lambda model, x: (model(x * scale) - x.sin()).square().mean() + extra, next(data)))
    return {"bias[0]": model[0].bias[0].item()}
"""


@pytest.mark.long
def test_weights_that_rounding_moves_are_named_and_can_be_left_out_by_their_full_names(tmp_path):
    (tmp_path / "a.py").write_text(BIAS_BEFORE_A_NORM)
    (tmp_path / "a.yaml").write_text("{entry: a.main, tensorboard: false, run_dir: run}")
    toolkit("train", "a.yaml", cwd=tmp_path)
    verify, elsewhere = ("verify", "run", "--tolerance", "1e-3"), {"cwd": tmp_path, "env": {"ROUNDING": "1.0000002"}}
    said = toolkit(*verify, "--ignore=model/*", **elsewhere, code=1).stdout
    assert "difference is in model/0.bias, model/1.running_mean.\nThe optimizer's state agrees" in said
    *weights, value = options = re.findall(r"--ignore=[^\s']+", said)
    assert f"follow the ignored ones. If so, add: '{value}'" in toolkit(*verify, *weights, **elsewhere, code=1).stdout
    toolkit(*verify, *options, **elsewhere)
    assert "ignored: model/0.bias, model/1.running_mean, result" in toolkit("show", "run", cwd=tmp_path).stdout
    elsewhere["env"]["EXTRA"] = "5"
    said = toolkit(*verify, **elsewhere, code=1).stdout
    assert "differs: loss was" in said
    assert re.findall(r"--ignore=[^\s']+", said) == options


@pytest.mark.long
@pytest.mark.parametrize("end", [4, 8])
def test_a_loop_that_stops_at_another_step_is_explained_and_shorter_windows_pass(tmp_path, end):
    stopping = '        if run.step == int(os.environ["END"]):\n            break\n    return'
    (tmp_path / "a.py").write_text(BIAS_BEFORE_A_NORM.replace("    return", stopping))
    (tmp_path / "a.yaml").write_text("{entry: a.main, tensorboard: false, run_dir: run}")
    toolkit("train", "a.yaml", cwd=tmp_path, env={"END": "6"})
    verify, elsewhere = ("verify", "run", "--tolerance", "1e-3"), {"cwd": tmp_path, "env": {"END": str(end)}}
    assert "as in early stopping" in toolkit(*verify, **elsewhere, code=1).stdout
    toolkit(*verify, "--steps", "3", **elsewhere)


@pytest.mark.long
def test_a_logged_value_beyond_the_tolerance_fails(copy_of, programs):
    run = copy_of()
    said = toolkit("verify", run, "--tolerance", "1e-3", cwd=programs, env={"DRIFT": "score", "BY": "1"}, code=1).stdout
    assert sizes_in(said).keys() == {"result.score"}
    assert show(run)["verified"][0]["differing_values"] == ["result.score"]


@pytest.mark.long
def test_other_kernels_come_close_in_each_window(copy_of, programs):
    run = copy_of("steps=90", "checkpoint.every=30")
    said = toolkit("verify", run, "--tolerance", "1e-4", "threads=2", cwd=programs, env=OLD_PROCESSOR).stdout
    (finding,) = show(run)["verified"]
    assert finding["steps"] == [[1, 10], [31, 40], [61, 70], [90, 90]]
    assert 0 < finding["relative_difference"] < 1e-4
    assert finding["not_as_recorded"] == ["machine"]
    assert "Not covered: the other 60 steps." in said
    assert "Not covered: the tensors" in said


@pytest.mark.long
def test_a_timing_does_not_count(project):
    toolkit("train", "planted", "entry=planted.timed", "run_dir=run", cwd=project)
    ignored = ["--ignore", "non*", "--ignore", "scores.*"]
    said = toolkit("verify", "run", "--tolerance", "0", *ignored, cwd=project).stdout
    assert "Not compared, as they follow the clock: lap" in said
    assert show(project / "run")["verified"][0]["relative_difference"] == 0


def test_the_windows_are_short_and_spread_and_end_at_checkpoints_where_they_can(trained):
    with replaying(RunFolder(trained("steps=130", "checkpoint.every=7", "checkpoint.keep=all")), []) as replayer:

        def planned(after=None, steps=None):
            return [(each.first, each.last, each.evaluates) for each in plan_windows(replayer, after, steps, print)]

        assert planned() == [(0, 14, False), (28, 42, False), (70, 84, False), (112, 130, True)]
        assert planned(steps=2) == [
            (0, 2, False),
            (42, 44, False),
            (84, 86, False),
            (126, 128, False),
            (130, 130, True),
        ]
        assert (planned("21", 5), planned("last")) == ([(21, 26, False)], [(130, 130, True)])


def test_a_plain_verify_that_the_machine_defeats_points_to_it(copy_of, programs):
    run, hint = made_elsewhere(copy_of()), "--tolerance 1e-3"
    assert hint in toolkit("verify", run, "nproc=1", cwd=programs, env={"DRIFT": "formula"}, code=1).stdout
    assert hint in refused("verify", run, "threads=2", cwd=programs)
    assert hint not in refused("verify", run, "seed=2", cwd=programs)
    made_elsewhere(run, device="cuda")
    assert hint in refused("verify", run, cwd=programs, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("value", ["-0.1", "nan", "inf", "1%", "1,5", ""])
def test_a_bad_tolerance_is_refused(tmp_path, value):
    said = refused("verify", "run", "--tolerance", value, cwd=tmp_path)
    assert f"'{value}' is not a relative difference. Give a finite number from 0 up" in said


@pytest.mark.long
def test_it_is_refused_for_a_script_and_with_locate(tmp_path):
    toolkit("run", "--run-dir", "run", "--", sys.executable, "-c", "open('out', 'w').write('1')", cwd=tmp_path)
    assert "is a recorded script" in refused("verify", "run", "--tolerance", "0", cwd=tmp_path)
    assert "takes no --tolerance" in refused("verify", "run", "--tolerance", "0", "--locate", cwd=tmp_path)
