"""A folder that the release wrote, kept in stored/. It is only read, since its bits are another machine's."""

import json
import shutil
from pathlib import Path

from safetensors.numpy import load_file

from toolkit.record.folder import RunFolder
from toolkit.record.integrity import stored_problems

from harness import edit_json, rows, show, toolkit

STORED = Path(__file__).with_name("stored") / "format-1"


def test_its_files_are_sound():
    assert RunFolder(STORED).read_manifest().format_version == 1
    assert stored_problems(RunFolder(STORED)) == []
    assert load_file(STORED / "checkpoints" / "step-00000006" / "model.safetensors")["weight"].shape == (1, 2)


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
