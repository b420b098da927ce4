"""Folders that the releases wrote, kept in stored/.

That of format 1 is only read, since its bits are another machine's. That of format 2 was stopped after step 3, and its
program rounds no number. format-2-end.json holds what the release gave when it ran that program straight through.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from toolkit.config.keys import identity
from toolkit.record.folder import RunFolder
from toolkit.record.integrity import stored_problems
from toolkit.record.provenance.machine import collect

from harness import edit_json, long, rows, show, toolkit

STORED = Path(__file__).with_name("stored") / "format-1"
STOPPED = STORED.with_name("format-2")


def test_its_files_are_sound():
    assert RunFolder(STORED).read_manifest().format_version == 1
    assert stored_problems(RunFolder(STORED)) == []
    assert load_file(STORED / "checkpoints" / "step-00000006" / "model.safetensors")["weight"].shape == (1, 2)


def test_the_stopped_one_is_sound_and_opens():
    assert RunFolder(STOPPED).read_manifest().format_version == 2
    assert stored_problems(RunFolder(STOPPED)) == []
    shown = show(STOPPED)
    assert (shown["status"], shown["guarantee"], shown["checkpoints"]) == ("interrupted", "exact", [3])


@pytest.mark.parametrize("nproc", [1, long(2)])
def test_the_stopped_one_resumes_with_every_variable_of_its_loop(tmp_path, nproc):
    run = shutil.copytree(STOPPED, tmp_path / "run")
    here = collect(None, "cpu", {})
    edit_json(
        run / "provenance/attempt-1.json",
        lambda recorded: recorded.update({part: here[part] for part in ("versions", "hardware", "packages")}),
    )
    toolkit("resume", run, f"nproc={nproc}", cwd=tmp_path)
    shown, result = show(run), json.loads((run / "result.json").read_text())
    expected = json.loads(STORED.with_name("format-2-end.json").read_text())
    assert {"digest": shown["digest"], "rows": rows(run), "result": result} == expected
    assert (shown["guarantee"], shown["attempts"][-1]["from_step"]) == ("exact", 3)
    toolkit("verify", run, "--from", "3", "nproc=1", cwd=tmp_path)


@pytest.mark.long
def test_it_resumes_again_and_again_with_settings_that_a_new_run_would_not_record(tmp_path):
    run, here = shutil.copytree(STOPPED, tmp_path / "run"), collect(None, "cpu", {})
    edit_json(
        run / "provenance/attempt-1.json",
        lambda recorded: recorded.update({part: here[part] for part in ("versions", "hardware", "packages")}),
    )
    edit_json(run / "hparams.json", lambda config: config.update(password_prod="sword-fish1", run_dir="s3://bucket/a"))
    config = RunFolder(run).read_config()
    edit_json(run / "manifest.json", lambda manifest: manifest.update(identity=identity(config)))
    toolkit("resume", run, "nproc=1", cwd=tmp_path)
    assert "finished already" in toolkit("resume", run, cwd=tmp_path).output
    assert (show(run)["guarantee"], stored_problems(RunFolder(run))) == ("exact", [])


def test_show_gives_what_it_holds():
    shown = show(STORED)
    index = json.loads((STORED / "checkpoints" / "step-00000006" / "checkpoint.json").read_text())
    assert (shown["status"], shown["guarantee"], shown["digest"]) == ("finished", "exact", index["digest"])
    assert (shown["step"], shown["checkpoints"]) == (6, [4, 6])
    assert shown["metrics"] == {"loss": rows(STORED)[-1]["loss"], "lr": 0.1}
    assert [attempt["extended"] for attempt in shown["attempts"]] == [{}, {"steps": [4, 6]}]


def test_it_is_listed_compared_and_reported(tmp_path):
    (listed,) = json.loads(toolkit("ls", STORED.parent, "--where", "lr=0.1", "--json", cwd=tmp_path).stdout)
    assert listed["id"] == show(STORED)["id"]
    assert "The results are the same." in toolkit("diff", STORED, STORED, cwd=tmp_path).stdout
    toolkit("report", STORED, cwd=tmp_path)
    assert listed["id"] in (tmp_path / "report.html").read_text()


def test_another_kind_of_fingerprint_is_no_difference_but_other_values_are(tmp_path):
    newer = shutil.copytree(STORED, tmp_path / "newer")
    edit_json(newer / "manifest.json", lambda manifest: manifest.update(format_version=2))

    def diff_with(changes, code):
        lines = (row | {"fingerprint": row["fingerprint"][::-1]} | changes.get(row["step"], {}) for row in rows(STORED))
        (newer / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return toolkit("diff", STORED, newer, cwd=tmp_path, code=code).stdout

    said = diff_with({}, code=0)
    assert "different kinds of fingerprint" in said
    assert "tensors are equal in the checkpoints of step 6" in said
    assert "The runs first differ at step 3." in diff_with({3: {"loss": 9.0}}, code=1)
    shutil.rmtree(newer / "checkpoints" / "step-00000006")
    with RunFolder(newer).checkpoints.writing(6, {"digest": "other", "row": {}, "latest": {}}) as checkpoint:
        shutil.copy(STORED / "checkpoints" / "step-00000004" / "digests.json", checkpoint)
    assert "tensors differ in the checkpoints of step 6" in diff_with({}, code=1)
