"""Code whose copy has marks runs as it was written, or the replay says that it does not."""

import sys

from toolkit.config.secrets.hiding import Secrets
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.originals import original
from toolkit.record.provenance.source import Snapshot, take_snapshot

from harness import files_of, show, toolkit

TYPED = b'API_KEY = "zq81x7w2k9"\n'


def test_a_notebooks_module_has_only_marks_that_its_ranks_can_fill(tmp_path):
    folder, code = RunFolder(tmp_path), b"split(token=token_ids2)\n"
    take_snapshot({"entry": "toolkit_notebook.main"}, tmp_path, Secrets({}), {"cells.py": code}).store(folder)
    assert original(folder, "notebook/cells.py", folder.source / "notebook/cells.py") == code


def test_a_configs_secret_of_the_same_name_does_not_hide_that_of_an_edited_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_SECRET_API_KEY", "of-the-config-1")
    folder, snapshot = RunFolder(tmp_path), Snapshot({}, {}, [])
    snapshot.add("project/a.py", TYPED, Secrets.find({}))
    snapshot.store(folder)
    (tmp_path / "a.py").write_bytes(TYPED + b"# edited\n")
    assert original(folder, "project/a.py", tmp_path / "a.py") == TYPED


def test_a_working_script_that_stands_in_for_its_copy_is_not_as_recorded(tmp_path):
    (tmp_path / "s.py").write_bytes(TYPED + b"open('out.txt', 'w').write('1')")
    toolkit("run", "--run-dir", "run", "--", sys.executable, "s.py", cwd=tmp_path)
    (tmp_path / "s.py").write_text("open('out.txt', 'w').write('2')")
    assert "held a secret (TOOLKIT_SECRET_API_KEY)" in toolkit("verify", "run", cwd=tmp_path, code=1).stdout
    toolkit("verify", "run", cwd=tmp_path, env={"TOOLKIT_SECRET_API_KEY": "zq81x7w2k9"})
    assert [each["not_as_recorded"] for each in show(tmp_path / "run")["verified"]] == [["source"], []]


def test_a_traceback_does_not_quote_a_typed_secret(tmp_path):
    (tmp_path / "s.py").write_text('int(api_key="zq81x7w2k9")')
    done = toolkit("run", "--run-dir", "run", "--", sys.executable, "s.py", cwd=tmp_path, code=1)
    assert 'int(api_key="<secret:TOOLKIT_SECRET_API_KEY>")' in done.output
    assert [name for name, content in files_of(tmp_path / "run").items() if b"zq81x7w2k9" in content] == []
