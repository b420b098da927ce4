"""toolkit.open_run and toolkit.find_runs."""

import importlib.util
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from reading.folders import as_json, copy_run, drop_checkpoints, editing, script_run, write_rows

from toolkit import ToolkitError, find_runs, open_run
from toolkit.core import stored_weights
from toolkit.record.folder import RunFolder
from toolkit.record.lock import hold

from harness import ROOT, code_block, rows, toolkit

KEEPER = """\
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        self.tied.weight, self.notes = self.first.weight, None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes

def main(run):
    net = Net()
    net.notes = {"words": ("a", "b"), "scale": torch.rand(3)}
    learner = run.learner("net", net, lambda params: torch.optim.SGD(params, 0.1))
    data = run.loader(torch.randn(8, 2), batch_size=4, micro_batch_size=2)
    for step in run.steps(3):
        run.log(learner.update(lambda net, x: net.tied(net.first(x)).square().mean(), next(data)))
        run.log({"val/loss": [2, 1, float("nan")][step - 1]})
        torch.save(net.state_dict(), run.output_dir / f"{step}.pt")
    return {"score": float("inf")}
"""


@pytest.fixture
def copy(reference):
    """Its best checkpoint, of step 80, is not its last."""
    run = copy_run(reference, Path("runs", "copy"))
    best = RunFolder(run).checkpoints.at(80)
    best.amend(best.index["row"] | {"val/loss": 0}, best.index["latest"])
    return run


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def assert_equal_tensors(found, expected):
    assert expected
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


def test_the_record_agrees_with_show_and_with_the_files(reference):
    run, shown = open_run(reference), as_json("show", reference)
    assert (run.status, run.step, run.digest, run.result) == ("finished", 100, shown["digest"], None)
    assert run.config == json.loads((reference / "hparams.json").read_text())
    assert run.metrics() == rows(reference)
    assert run.latest["final/loss"] == rows(reference)[-1]["final/loss"]
    for name in ("status", "result", "new"):
        with pytest.raises(AttributeError):
            setattr(run, name, 1)


def test_a_run_is_named_by_path_id_or_latest_and_outlives_a_change_of_folder(copy, monkeypatch):
    run = open_run(copy)
    assert {open_run(name) for name in (str(copy), run.id[:3], "latest")} == {run}
    monkeypatch.chdir("runs")
    assert len(run.metrics()) == 101
    run.path.rename("moved")
    with pytest.raises(ToolkitError, match="missing"):
        run.metrics()


def test_bad_input(copy):
    calls = {
        "'nothing' is not a run": lambda: open_run("nothing"),
        "got 1234, but takes text or a path": lambda: open_run(1234),
        "'nothing' is not a folder": lambda: find_runs("nothing"),
        "named 'modle'.*model, average": lambda: open_run(copy).weights("modle"),
        "no checkpoint '7'.*90, 100": lambda: open_run(copy).weights(checkpoint=7),
        "has no checkpoint. Wait": lambda: open_run(drop_checkpoints(copy)).weights(),
    }
    for message, call in calls.items():
        with pytest.raises(ToolkitError, match=message):
            call()


def test_runs_are_found_oldest_first_and_a_damaged_one_hides_no_other(reference):
    assert find_runs() == []
    for day, name in enumerate(("z", "deep/a", "broken", "m"), 1):
        with editing(copy_run(reference, Path("runs", name)) / "manifest.json") as manifest:
            manifest["created"] = f"2026-01-0{day}T00:00:00+00:00"
    Path("runs/broken/hparams.json").write_text("[]")
    with pytest.warns(UserWarning, match="runs/broken is damaged"):
        assert [run.name for run in find_runs()] == ["z", "a", "m"]
    with pytest.raises(ToolkitError, match="runs/broken is damaged"):
        open_run("runs/broken")
    assert find_runs("runs/deep") == find_runs("runs/deep/a") == [open_run("runs/deep/a")]


def test_a_live_run_gives_its_whole_rows_as_they_come(reference):
    path = drop_checkpoints(copy_run(reference, Path("live"), status="running"))
    write_rows(path, [{"step": 1, "a": "nan", "b": "inf", "c": "-inf", "d": "text"}])
    with hold(path / ".toolkit.lock"), (path / "metrics.jsonl").open("a", buffering=1) as file:
        print('{"step": 2}', end="", file=file, flush=True)
        run = open_run(path)
        assert (run.status, run.step) == ("running", 1)
        (row,) = run.metrics()
        assert math.isnan(row.pop("a")) and math.isnan(run.latest["a"])
        assert row == {"step": 1, "b": math.inf, "c": -math.inf, "d": "text"}
        print(file=file)
        assert [row["step"] for row in run.metrics()] == [1, 2]
    assert open_run(path).status == "interrupted"


def test_a_script_has_outputs_and_no_weights(reference):
    run = open_run(script_run(reference, Path("script"), {"model.pt": "1"}))
    assert (run.step, run.metrics(), run.result, list(run.outputs)) == (0, [], None, ["model.pt"])
    with pytest.raises(ToolkitError, match="records a script"):
        run.weights()


def test_a_folder_of_format_1():
    run = open_run(ROOT / "tests" / "release" / "stored" / "format-1")
    model = torch.nn.Linear(2, 1)
    model.load_state_dict(run.weights())
    assert run.result == {"bias": model.bias.item()}
    assert [row["step"] for row in run.metrics()] == [1, 2, 3, 4, 5, 6]


def test_weights_are_the_whole_state_dict_that_training_had(project):
    (project / "keeper.py").write_text(KEEPER)
    (project / "cfgs" / "keeper.yaml").write_text("{entry: keeper.main, device: cpu, checkpoint: {every: 1}}")
    toolkit("train", "keeper", "nproc=1", "run_dir=run", cwd=project)
    run = open_run(project / "run")
    assert run.result == {"score": math.inf}
    for which, step in {"best": 2, "last": 3, 2: 2}.items():
        found, expected = run.weights("net", which), torch.load(run.path / "output" / f"{step}.pt")
        assert found["_extra_state"].pop("words") == expected["_extra_state"].pop("words")
        assert_equal_tensors(found, expected)


def test_the_manual_s_example_loads_the_best_run(copy):
    specification = importlib.util.spec_from_file_location("tricky", ROOT / "tests" / "project" / "tricky.py")
    specification.loader.exec_module(tricky := importlib.util.module_from_spec(specification))
    names = {"model": tricky.Net(0, 1)}
    exec(code_block("docs/guides/compare.md", "find_runs("), names)
    stored = copy / "checkpoints" / "step-00000080" / "model.safetensors"
    assert_equal_tensors(dict(names["model"].state_dict()), safetensors.torch.load_file(stored))


@pytest.mark.parametrize("file", ["model.safetensors", "training-state.json", "checkpoint.json"])
def test_damaged_weights_are_refused_and_not_replaced_by_others(copy, file):
    flip_a_bit(copy / "checkpoints" / "step-00000080" / file)
    for which in ("best", 80):
        with pytest.raises(ToolkitError, match=f"is damaged: {file}"):
            open_run(copy).weights(checkpoint=which)
    assert open_run(copy).weights(checkpoint=90)


def test_a_checkpoint_that_a_live_run_prunes_meanwhile_is_chosen_again(copy, monkeypatch):
    def prune_after(path, checksum=stored_weights.sha256_of):
        found = checksum(path)
        if path.name == "model.safetensors":
            shutil.rmtree(copy / "checkpoints" / "step-00000100", ignore_errors=True)
        return found

    monkeypatch.setattr(stored_weights, "sha256_of", prune_after)
    assert_equal_tensors(open_run(copy).weights(checkpoint="last"), open_run(copy).weights(checkpoint=90))


def test_reading_writes_nothing_even_if_the_weights_are_edited(copy):
    def times():
        return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}

    before = times()
    (run,) = find_runs()
    run.metrics(), run.result, run.weights()["unused"].zero_()
    assert run.weights()["unused"].all()
    assert times() == before


def test_only_weights_imports_torch(copy):
    script = (
        "import sys, toolkit\n"
        "for run in (toolkit.open_run('latest'), *toolkit.find_runs()):\n"
        "    print(run, run.config, run.digest, run.result, run.latest, run.best_checkpoint, run.metrics())\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
