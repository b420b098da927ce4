"""The experiment through the real command, at a tiny size."""

import json
import math
import shutil
from importlib.util import find_spec

import pytest

from toolkit.experiments.dialog_lm.bigram import held_out_loss
from toolkit.experiments.dialog_lm.windows import Windows

from harness import files_of, kill_9, refused, rows, show, started, toolkit, wait_for_step

TINY = [
    "train",
    "dialog_lm",
    "epochs=0.5",
    "batch_size=12",
    "micro_batch_size=3",
    "data.held_out=0.02",
    "model={depth:1,width:32,heads:2,context:64,dropout:0.05}",
    "optimizer={lr:0.02,warmup_steps:10}",
    "evaluation.every=50",
    "samples={count:3,new_tokens:10}",
    "checkpoint.every=10",
    "run_dir=run",
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dialog_lm")
    toolkit(*TINY, "nproc=1", cwd=folder)
    return folder / "run"


def use_copy(reference, tmp_path, command, *options):
    """Run eval or predict on a copy of the reference run, and return the folder that it wrote."""
    run_dir = shutil.copytree(reference, tmp_path / "run")
    toolkit(command, "run", "nproc=1", *options, cwd=tmp_path)
    assert files_of(run_dir / "data") == files_of(reference / "data")
    (folder,) = run_dir.glob(f"output/{command}-*")
    return folder


def test_it_trains_for_its_epochs_and_beats_the_bigram(reference):
    last = rows(reference)[-1]
    assert last["step"] == math.ceil(round(0.5 * len(Windows(reference / "data/windows", "train"))) / 12)
    assert last["val/loss"] < held_out_loss(reference)
    assert (reference / "output/samples.txt").read_text().split("---")[0].split() == last["sample"].split()


def test_two_ranks_a_kill_and_a_resume_on_three_change_nothing(reference, tmp_path):
    run_dir = tmp_path / "run"
    with started(*TINY, "nproc=2", "workers=1", cwd=tmp_path) as process:
        wait_for_step(run_dir, 35, process)
        kill_9(process)
    assert show(run_dir)["status"] == "interrupted"
    # What a kill during preparation leaves behind.
    (run_dir / "data/windows/stamp").unlink()
    (run_dir / "data/windows/train.tokens").write_bytes(b"cut")
    toolkit("resume", "run", "nproc=3", "workers=0", cwd=tmp_path)
    assert show(run_dir)["digest"] == show(reference)["digest"]
    assert rows(run_dir) == rows(reference)
    assert files_of(run_dir / "output") == files_of(reference / "output")


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
def test_it_trains_with_sharded_weights(reference, tmp_path):
    toolkit(*TINY, "backend=deepspeed", "deepspeed.stage=3", "steps=6", "evaluation.every=3", "nproc=1", cwd=tmp_path)
    losses = [row["loss"] for row in rows(tmp_path / "run")[1:]]
    assert losses == pytest.approx([row["loss"] for row in rows(reference)[1:7]], rel=1e-3)


def test_eval_repeats_the_best_score(reference, tmp_path):
    folder = use_copy(reference, tmp_path, "eval")
    assert rows(folder)[-1]["val/loss"] == min(row.get("val/loss", math.inf) for row in rows(reference))


def test_predict_continues_a_prompt_and_keeps_the_tokenizer_on_other_data(reference, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("A: one\n---\nB: two\n")
    folder = use_copy(reference, tmp_path, "predict", f"data.root={other}", "samples.prompt='Ada: Just two teas.'")
    samples = (folder / "samples.txt").read_text().split("\n\n---\n\n")
    assert [sample.split("\n\n")[0] for sample in samples] == ["Ada: Just two teas."] * 3


def test_a_bad_line_stops_the_run_before_its_first_step(tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps(["Hello.", "Hi."]) + "\n\n{oops\n")
    assert "chat.jsonl, line 3, is not JSON" in refused(*TINY, "data.root=chat.jsonl", "nproc=2", cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.name != "run"] == ["chat.jsonl"]
