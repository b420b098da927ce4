"""What runs is what the user wrote, whatever the environment holds."""

import json
import os

import pytest

from toolkit import ToolkitError
from toolkit.config.secrets.hiding import Secrets
from toolkit.record.folder import RunFolder
from toolkit.record.integrity import changes_to_copy
from toolkit.record.provenance import source
from toolkit.record.provenance.originals import original
from toolkit.record.provenance.source_files import Tree

from harness import edit_json, files_of, refused, toolkit

CODE = b'LABEL = "category"\nKEY = "a1b2c3d4e5f6"  # \xff <secret:MINE>\n'


@pytest.fixture
def working(tmp_path, monkeypatch):
    monkeypatch.setenv("LABEL_KEY", "category")
    monkeypatch.setenv("MY_API_KEY", "a1b2c3d4e5f6")
    (tmp_path / "project").mkdir()
    (tmp_path / "run").mkdir()
    return tmp_path / "project" / "a.py"


def record(working, content):
    working.write_bytes(content)
    folder = RunFolder(working.parents[1] / "run")
    source.snapshot_of([Tree("project", working.parent)], None, 1, Secrets.find({})).store(folder)
    return folder


def record_as_released(working, content, copy):
    working.write_bytes(content)
    folder = RunFolder(working.parents[1] / "run")
    source.Snapshot({"project": str(working.parent)}, {"project/a.py": copy}, []).store(folder)
    edit_json(folder.source_index, lambda index: index.pop("redacted"))
    return folder


def test_code_without_a_credential_is_copied_as_it_is(working):
    content = b'LABEL = "category"  # <secret:LABEL_KEY>\n'
    folder = record(working, content)
    working.unlink()
    assert files_of(folder.source) == {"project/a.py": content}
    assert original(folder, "project/a.py", working) == content


def test_code_with_a_credential_runs_as_written_or_not_at_all(working, monkeypatch):
    folder = record(working, CODE)
    assert b"a1b2" not in b"".join(files_of(folder.path).values())
    assert source.hashes_of_copy(folder) == source.recorded_hashes(folder)
    working.write_bytes(b"edited")
    assert original(folder, "project/a.py", working) == CODE

    monkeypatch.setenv("MY_API_KEY", "f6e5d4c3b2a1")
    with pytest.raises(ToolkitError, match=r"held a secret \(MY_API_KEY\)"):
        original(folder, "project/a.py", working)
    working.write_bytes(CODE)
    assert original(folder, "project/a.py", working) == CODE
    now = source.snapshot_of([Tree("project", working.parent)], None, 1, Secrets.find({}))
    assert now.hashes() == source.recorded_hashes(folder)

    (folder.source / "project/a.py").write_bytes(b"edited")
    assert source.hashes_of_copy(folder) != source.recorded_hashes(folder)


def test_a_released_copy_runs_only_as_the_working_file_bears_out(working, monkeypatch):
    folder = record_as_released(working, b'A = "category"\n', b'A = "<secret:LABEL_KEY>"\n')
    assert original(folder, "project/a.py", working) == b'A = "category"\n'
    assert changes_to_copy(folder) == []

    monkeypatch.setenv("LABEL_KEY", "sentiment")
    assert "LABEL_KEY, which had another value" in changes_to_copy(folder)[0]
    with pytest.raises(ToolkitError, match="from LABEL_KEY"):
        original(folder, "project/a.py", working)
    working.write_bytes(b'A = "sentiment"\n')
    os.utime(working, (working.stat().st_mtime + 60,) * 2)
    with pytest.raises(ToolkitError, match="from LABEL_KEY"):
        original(folder, "project/a.py", working)


def test_a_released_copy_with_a_credential_needs_no_working_file(working, monkeypatch):
    folder = record_as_released(working, b'A = "a1b2c3d4e5f6"\n', b'A = "<secret:MY_API_KEY>"\n')
    with monkeypatch.context() as later, pytest.raises(ToolkitError, match="from MY_API_KEY"):
        later.setenv("MY_API_KEY", "f6e5d4c3b2a1")
        original(folder, "project/a.py", working)
    working.unlink()
    assert original(folder, "project/a.py", working) == b'A = "a1b2c3d4e5f6"\n'


PROGRAM = """\
import json, os
import checks

def main(run):
    checks.linear(run)
    password = os.environ["DB_PASSWORD"]
    print(password, [password], json.dumps(password))
    return {"category": run.config.label, "sum": sum(b"a1b2c3d4e5f6"), "password": password}
"""


def test_a_resume_in_another_environment_runs_the_same_code_and_config(project):
    (project / "mine.py").write_text(PROGRAM)
    (project / "cfgs/mine.yaml").write_text("defaults: [checks]\nentry: mine.main\nlabel: category\nnproc: 1\n")
    env = {"LABEL_KEY": "category", "MY_API_KEY": "a1b2c3d4e5f6", "DB_PASSWORD": 'pä\\ss"Zq7'}
    output = toolkit("train", "mine", "run_dir=run", cwd=project, env=env).output
    env |= {"LABEL_KEY": "sentiment", "MY_API_KEY": "0000aaaa1111"}
    output += toolkit("resume", "run", "steps=7", cwd=project, env=env).output
    result = json.loads((project / "run/result.json").read_text())
    assert (result["category"], result["sum"]) == ("category", sum(b"a1b2c3d4e5f6"))
    everything = b"".join(files_of(project / "run").values()) + output.encode()
    assert b"<secret:DB_PASSWORD>" in everything
    assert b'"Zq7' not in everything
    assert b"a1b2c3d4e5f6" not in everything

    (project / "mine.py").write_text(PROGRAM + "# edited\n")
    assert "held a secret (MY_API_KEY)" in refused("resume", "run", "steps=8", cwd=project, env=env)


def test_a_secret_that_only_the_code_has_stays_out_of_the_copy(working):
    content = b'API_KEY = "zq81x7w2k9"\nlogin("hf_%s")\nsend(api_key="other-77q2x")\n' % (b"Zx81Qw" * 6)
    folder = record(working, content + b'tokens = load(key="train_2024", pad_token="extra_id_10", secret=image_10_a)\n')
    assert files_of(folder.source)["project/a.py"].decode().splitlines() == [
        'API_KEY = "<secret:TOOLKIT_SECRET_API_KEY>"',
        'login("<secret:TOOLKIT_SECRET_TEXT>")',
        'send(api_key="<secret:TOOLKIT_SECRET_API_KEY_2>")',
        'tokens = load(key="train_2024", pad_token="extra_id_10", secret=image_10_a)',
    ]
    written = working.read_bytes()
    working.write_bytes(b"import os\n" + content)
    assert original(folder, "project/a.py", working) == written
    working.unlink()
    with pytest.raises(ToolkitError, match="TOOLKIT_SECRET_API_KEY"):
        original(folder, "project/a.py", working)
