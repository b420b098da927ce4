"""What a tracker makes of files that a kill, a changed resume or a late log left behind."""

import os
import shutil

import pytest
from reading.folders import copy_run, drop_checkpoints, editing, long_rows, write_rows
from trackers.stored import events, logged, scalars, wandb_history, wandb_parts

from toolkit.record.metrics import MetricsWriter
from toolkit.trackers.tail import Tail

from harness import files_of, rows, toolkit


@pytest.fixture
def run(reference, tmp_path):
    run = drop_checkpoints(copy_run(reference, tmp_path / "run"))
    shutil.rmtree(run / "summaries")
    (run / "performance.jsonl").unlink()
    return run


def mirror(run, *options):
    toolkit("mirror", run, *options, cwd=run.parent)


def test_by_default_there_are_events_and_no_wandb(reference):
    assert [event.step for event in events(reference)] == list(range(101))
    assert not (reference / "wandb").exists()


def test_torn_files_then_a_resume_that_changed_the_past(run):
    write_rows(run, long_rows(400))
    mirror(run, "--wandb", "offline")
    for path in (*wandb_parts(run), *run.glob("summaries/*tfevents*")):
        os.truncate(path, path.stat().st_size * 3 // 4)
    assert 0 < len(wandb_history(run)) < 400
    mirror(run, "--wandb", "offline")
    assert [logged(row) for row in wandb_history(run)] == rows(run)
    assert [event.step for event in events(run)] == list(range(401))

    with editing(run / "manifest.json") as manifest:
        manifest["attempts"].append(manifest["attempts"][0] | {"from_step": 390, "changes": ["lr: was 1, is 2"]})
    write_rows(run, long_rows(405, diverge_at=391))
    mirror(run, "--wandb", "offline")
    assert [logged(row) for row in wandb_history(run)[401:]] == rows(run)[391:]
    assert [row["_step"] for row in wandb_history(run)] == list(range(416))
    assert scalars(run, "loss")[390:] == [(row["step"], pytest.approx(row["loss"])) for row in rows(run)[391:]]


def test_a_row_that_grew_gives_only_its_new_values_and_then_nothing(run):
    row = {"step": 1, "loss": 0.1, "blown": "nan", "huge": 1e300, "note": "text"}
    write_rows(run, [row])
    mirror(run)
    write_rows(run, [row | {"final": 2}])
    mirror(run)
    assert [[each.tag for each in event.summary.value] for event in events(run)] == [
        ["loss", "blown", "huge"],
        ["final"],
    ]
    before = files_of(run / "summaries")
    mirror(run)
    assert files_of(run / "summaries") == before


def test_the_tail_keeps_back_the_row_that_may_be_rewritten(tmp_path):
    writer, tail = MetricsWriter(tmp_path / "metrics.jsonl"), Tail(tmp_path / "metrics.jsonl")
    writer.write({"step": 1}), writer.write({"step": 2, "text": "a long value"})
    assert (tail.read(), tail.read()) == ([{"step": 1}], [])
    writer.write({"step": 2, "text": ""})
    assert (tail.read(), tail.last) == ([], {"step": 2, "text": ""})


@pytest.mark.parametrize("step", [0, 2500, 5000])
def test_the_tail_finds_a_step_in_a_long_file(tmp_path, step):
    write_rows(tmp_path, long_rows(5000))
    tail = Tail(tmp_path / "metrics.jsonl")
    tail.seek(step)
    steps = [row["step"] for some in iter(tail.read, []) for row in some] + [tail.last["step"]]
    assert step - 2000 < steps[0] <= step
    assert steps == list(range(steps[0], 5001))
