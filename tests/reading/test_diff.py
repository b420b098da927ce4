"""toolkit diff."""

import json

import pytest
from reading.folders import (
    as_json,
    command,
    copy_run,
    drop_checkpoints,
    edit_rows,
    edit_source,
    edit_tensor,
    editing,
    long_rows,
    script_run,
    write_rows,
)

from toolkit.record.diff.compare import first_divergent_step
from toolkit.record.folder import RunFolder

from harness import rows


@pytest.fixture
def twin(reference, tmp_path):
    return copy_run(reference, tmp_path / "twin")


def causes(report, decisive=True):
    return [(each["kind"], each["name"]) for each in report["differences"] if each["can_change_result"] == decisive]


def diverge(run, step):
    edit_rows(run, lambda row: row["step"] >= step and {"fingerprint": "0" * 16})


def test_what_cannot_change_a_result_is_no_difference_in_it(reference, twin):
    with editing(twin / "hparams.json") as config:
        config.update(workers=3, tags=["x"])
    with editing(twin / "manifest.json") as manifest:
        manifest["attempts"][0]["nproc"] = 3
    with editing(twin / "provenance" / "attempt-1.json") as machine:
        machine["packages"]["ruff"] = "0.0.1"
        machine["hardware"]["cores"] = 999
    edit_source(twin, "project/checks.py", "import copy", "import copy as c")
    report = as_json("diff", reference, twin)
    assert (report["results_differ"], report["first_divergent_step"], causes(report)) == (False, None, [])
    assert {name for _, name in causes(report, False)} == {"workers", "tags", "nproc", "ruff", "cores", "checks.py"}
    assert "The results are the same." in command("diff", reference, twin).out


def test_a_run_that_failed_after_its_last_step_is_not_the_same_as_one_that_finished(reference, twin):
    with editing(twin / "manifest.json") as manifest:
        manifest["attempts"][-1]["status"] = "failed"
    said = command("diff", reference, twin, code=1).out
    assert "B has not finished." in said
    assert "the same" not in said
    assert "The results are the same so far." in command("diff", twin, twin).out


def test_causes_come_first_then_the_step_and_the_tensors(reference, twin):
    with editing(twin / "hparams.json") as config:
        config.update(lr=0.5, console="file")
    with editing(twin / "provenance" / "attempt-1.json") as machine:
        machine["packages"]["numpy"] = "1.0"
        machine["hardware"]["cpu"] = "Another"
        machine["environment"]["MKL_CBWR"] = "AVX2"
    edit_source(twin, "project/tricky.py", "0.01 * noise", "0.02 * noise")
    diverge(twin, 85)
    edit_tensor(twin, 90, "model/unused"), edit_tensor(twin, 100, "model/sometimes.bias")
    report = as_json("diff", reference, twin, code=1)
    assert [name for _, name in causes(report)] == ["lr", "tricky.py", "numpy", "cpu", "MKL_CBWR"]
    assert (report["first_divergent_step"], report["checkpoint_step"]) == (85, 90)
    assert report["differing_tensors"] == ["model/unused"]

    source = (twin / "source/project/tricky.py").read_text()
    line = source[: source.index("0.02 * noise")].count("\n") + 1
    text = command("diff", reference, twin, code=1).out
    parts = ["lr: 0.01 -> 0.5", f"tricky.py:{line}", "0.02 * noise", "at step 85", "model/unused", "console"]
    assert sorted(parts, key=text.index) == parts
    assert "Nothing in the records" not in text


def test_an_edited_data_file_is_a_cause_and_a_moved_data_set_is_not(reference, tmp_path):
    for name, second in (("here", "1"), ("there", "2")):
        run = copy_run(reference, tmp_path / name, data={"root": name})
        files = {"a.json": {"sha256": "1", "stamp": [name]}, "b.json": {"sha256": second, "stamp": [name]}}
        (run / "data.json").write_text(json.dumps({"data.root": files}))
    assert causes(as_json("diff", "here", "there")) == [("data", "data.root/b.json")]


def test_a_kept_value_that_differs_is_a_cause(reference, twin, tmp_path):
    other = copy_run(reference, tmp_path / "other")
    for run, words in ((twin, '["a", "b"]'), (other, '["b", "a"]')):
        (run / "checkpoints/step-00000100/kept-values.json").write_text(json.dumps({"words": words, "mean": "0.5"}))
    assert causes(as_json("diff", twin, other)) == [("data", "run.keep('words')")]
    assert causes(as_json("diff", twin, drop_checkpoints(other))) == []


def test_a_divergence_without_a_cause_points_to_locate(reference, twin):
    diverge(twin, 7)
    text = command("diff", reference, twin, code=1).out
    assert "first differ at step 7" in text
    assert "--locate" in text


def test_the_rank_count_is_a_cause_without_the_exact_guarantee(reference, twin):
    with editing(twin / "manifest.json") as manifest:
        manifest["guarantee"], manifest["attempts"][0]["nproc"] = "repeatable", 2
    assert causes(as_json("diff", reference, twin)) == [("launch", "nproc")]


def test_equal_weights_with_other_logged_values(reference, twin):
    edit_rows(twin, lambda row: row["step"] >= 30 and {"draws": 0, "only/here": 1})
    report = as_json("diff", reference, twin, code=1)
    assert report["first_divergent_step"] is None
    assert report["first_differing_values"] == {"step": 30, "values": {"draws": [rows(reference)[30]["draws"], 0]}}
    command("diff", reference, twin, "--ignore", "dr*")


def test_what_the_runs_returned_is_compared(reference, twin, tmp_path):
    other = copy_run(reference, tmp_path / "other")
    for run, score in ((twin, 0.5), (other, 0.75)):
        (run / "result.json").write_text(json.dumps({"score": score, "count": 3}))
    found = as_json("diff", twin, other, code=1)["first_differing_values"]
    assert found == {"step": 100, "values": {"result.score": [0.5, 0.75]}}
    command("diff", twin, other, "--ignore", "score")


def test_a_killed_run_agrees_as_far_as_it_got(reference, twin):
    write_rows(drop_checkpoints(twin), rows(reference)[:41])
    with (twin / "metrics.jsonl").open("a") as file:
        file.write('{"step": 41, "loss": 1, "fingerprint": "12')
    text = command("diff", reference, twin, code=1).out
    assert "equal at every step up to 40" in text
    assert "A ends at step 100 and B at step 40" in text


@pytest.mark.parametrize("step", [1, 1234, 4000])
def test_the_first_step_is_found_past_equal_blocks_gaps_and_timings(tmp_path, step):
    a, b = tmp_path / "a", tmp_path / "b"
    a.mkdir(), b.mkdir()
    write_rows(a, long_rows(4000))
    write_rows(b, long_rows(4000, diverge_at=step))
    assert first_divergent_step(RunFolder(a), RunFolder(b)) == step
    write_rows(b, ({"seconds": 0.1} | row for row in long_rows(4000, diverge_at=step) if row["step"] % 7))
    assert first_divergent_step(RunFolder(a), RunFolder(b)) == first_divergent_step(RunFolder(b), RunFolder(a)) == step
    assert first_divergent_step(RunFolder(a), RunFolder(a)) is None


def test_scripts_are_compared_by_what_they_wrote(reference, tmp_path):
    script_run(reference, tmp_path / "a", {"model.pt": "1", "log.txt": "noon"})
    script_run(reference, tmp_path / "b", {"log.txt": "dusk", "model.pt": "1"})
    script_run(reference, tmp_path / "c", {"model.pt": "2"}, seed=1)
    assert as_json("diff", "a", "b", code=1)["differing_outputs"] == ["log.txt"]
    command("diff", "a", "b", "--ignore", "*.txt")
    text = command("diff", "a", "c", code=1).out
    assert all(part in text for part in ("seed: 0 -> 1", "model.pt differs", "log.txt is only in A"))
    command("diff", "a", reference, code=1)
    silent = script_run(reference, tmp_path / "silent", {})
    assert "Neither run has a result" in command("diff", silent, silent).out


def test_long_lists_are_cut_unless_all_is_asked_for(reference, tmp_path):
    many = {f"key{number:03}": number for number in range(200)}
    copy_run(reference, tmp_path / "a", prompt="x" * 500 + "one")
    copy_run(reference, tmp_path / "b", prompt="x" * 500 + "two", zoo=many)
    text = command("diff", "a", "b").out
    assert len(text) < 1500
    assert 'xone" -> ...' in text
    assert "key199" in command("diff", "a", "b", "--all").out


def test_bad_input(reference, twin):
    assert "'nowhere' is not a run" in command("diff", reference, "nowhere", code=2).err
    (twin / "provenance" / "attempt-1.json").write_text("{}")
    assert "damaged" in command("diff", reference, twin, code=2).err
