"""The experiment through the real command, at a tiny size."""

import json
import math
import shutil
from importlib.util import find_spec
from zipfile import ZipFile

import pytest
from experiments.tiny import DIALOG

from toolkit.experiments.dialog_lm.bigram import held_out_loss
from toolkit.experiments.dialog_lm.windows import Windows

from harness import assert_same_run, copy_as_if_killed, files_of, refused, rows, toolkit


@pytest.fixture
def reference(once):
    return DIALOG.reference(once)


def use_copy(reference, tmp_path, command, *options):
    folder = DIALOG.use_copy(reference, tmp_path, command, *options)
    assert files_of(tmp_path / "run/data") == files_of(reference / "data")
    return folder


def test_it_trains_for_its_epochs_and_beats_the_bigram(reference):
    last = rows(reference)[-1]
    assert last["step"] == math.ceil(round(0.5 * len(Windows(reference / "data/windows", "train"))) / 12)
    assert last["val/loss"] < held_out_loss(reference)
    assert (reference / "output/samples.txt").read_text().split("---")[0].split() == last["sample"].split()


@pytest.mark.long
def test_a_resume_mends_what_a_kill_during_preparation_left(reference, tmp_path):
    run_dir = copy_as_if_killed(reference, tmp_path / "run")
    (run_dir / "data/windows/stamp").unlink()
    (run_dir / "data/windows/train.tokens").write_bytes(b"cut")
    toolkit("resume", "run", "nproc=2", cwd=tmp_path)
    assert_same_run(run_dir, reference)


@pytest.mark.long
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
def test_it_trains_with_sharded_weights(reference, tmp_path):
    DIALOG.train("backend=deepspeed", "deepspeed.stage=3", "steps=6", "evaluation.every=3", "nproc=1", cwd=tmp_path)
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


def other_corpus(folder):
    (folder / "other.txt").write_text("---\n".join(f"A: Is it {n}?\nB: It is {n}.\n" for n in range(200)))
    return "data.root=other.txt"


def tokenizer_of(run_dir):
    return (run_dir / "data/tokenizer.json").read_text()


@pytest.mark.long
def test_a_run_on_inherited_weights_has_their_tokenizer_wherever_it_goes(reference, tmp_path):
    parent = shutil.copytree(reference, tmp_path / "parent")
    child = DIALOG.train("init_from=parent", other_corpus(tmp_path), "steps=12", "nproc=2", cwd=tmp_path)
    assert tokenizer_of(child) == tokenizer_of(parent)
    shutil.rmtree(parent)
    toolkit("pack", "run", "-o", "run.zip", cwd=tmp_path)
    assert not [name for name in ZipFile(tmp_path / "run.zip").namelist() if "/data/windows/" in name]
    toolkit("reproduce", "run.zip", "nproc=1", "--run-dir", "again", cwd=tmp_path)
    assert_same_run(tmp_path / "again", child)


@pytest.mark.long
def test_a_branch_on_other_data_keeps_the_tokenizer_through_resume_verify_and_eval(reference, tmp_path):
    last = rows(reference)[-1]["step"]
    toolkit("branch", reference, other_corpus(tmp_path), f"steps={last + 25}", "run_dir=run", "nproc=1", cwd=tmp_path)
    branch, killed = tmp_path / "run", copy_as_if_killed(tmp_path / "run", tmp_path / "killed")
    assert tokenizer_of(branch) == tokenizer_of(reference)
    shutil.rmtree(killed / "data")
    toolkit("resume", "killed", cwd=tmp_path)
    assert_same_run(killed, branch)
    toolkit("verify", "run", cwd=tmp_path)
    toolkit("eval", "run", "--checkpoint", "last", cwd=tmp_path)
    assert rows(next(branch.glob("output/eval-*")))[-1]["val/loss"] == rows(branch)[-1]["val/loss"]


def test_a_bad_line_stops_the_run_before_its_first_step(tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps(["Hello.", "Hi."]) + "\n\n{oops\n")
    assert "chat.jsonl, line 3, is not JSON" in refused(
        *DIALOG.command("data.root=chat.jsonl", "nproc=2"), cwd=tmp_path
    )
    assert [path.name for path in tmp_path.iterdir() if path.name != "run"] == ["chat.jsonl"]
