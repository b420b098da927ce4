import json
import shutil

import pytest

from toolkit.errors import ToolkitError
from toolkit.record.folder import RunFolder
from toolkit.record.provenance import machine, toolkit_code
from toolkit.record.provenance.schema import read_provenance
from toolkit.record.provenance.source_files import source_files

from harness import ROOT, edit_json


@pytest.fixture
def folder(tmp_path):
    return RunFolder(shutil.copytree(ROOT / "tests" / "release" / "stored" / "format-1", tmp_path / "run"))


def test_what_the_release_wrote_and_what_is_collected_today_are_read_whole(folder):
    assert read_provenance(folder, 1) == json.loads(folder.provenance(1).read_text())
    today = machine.collect(ROOT, "cpu", {}) | {"later": 1}
    folder.provenance(2).write_text(json.dumps(today))
    assert read_provenance(folder) == today


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content["versions"].pop("torch"), "versions.torch: Field required"),
        (lambda content: content["hardware"].update(gpus="A100"), "hardware.gpus: Input should be a valid list"),
        (lambda content: content["packages"].update(numpy=2), "packages.numpy: Input should be a valid string"),
    ],
)
def test_damage_is_named_by_its_file_and_key(folder, damage, message):
    edit_json(folder.provenance(2), damage)
    with pytest.raises(ToolkitError, match=rf"attempt-2.json is damaged \({message}\)"):
        read_provenance(folder)


def test_the_hash_of_toolkit_follows_its_code_wherever_it_lies(tmp_path):
    copy = shutil.copytree(ROOT / "toolkit", tmp_path / "toolkit", ignore=shutil.ignore_patterns("__pycache__"))
    assert toolkit_code.hash_of(toolkit_code.files_below(copy)) == toolkit_code.installed_hash()
    (copy / "core" / "seeds.py").write_text("")
    assert toolkit_code.hash_of(toolkit_code.files_below(copy)) != toolkit_code.installed_hash()


def test_a_line_of_gitignore_that_is_no_pattern_is_passed_over(tmp_path):
    (tmp_path / ".gitignore").write_text("data\\\n!\n[z-a].py\nprivate.py\n")
    (tmp_path / "private.py").touch(), (tmp_path / "train.py").touch()
    assert list(source_files(tmp_path, None)) == [tmp_path / "train.py"]
