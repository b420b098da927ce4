"""The commands take an archive in place of a run, and refuse one that is not sound."""

import io
import json
import random
import shutil
import subprocess
import sys
import tarfile
import unicodedata
import zipfile

import pytest

import toolkit as library
from toolkit.archive.index import Index
from toolkit.archive.unpack import require_plausible_size, unpack
from toolkit.cli.main import main
from toolkit.errors import ToolkitError

from harness import files_of, long, rows, show, toolkit


@pytest.fixture
def reader(author, tmp_path):
    """Someone else, who has put the data where the author had it: in the working folder and in the home folder."""
    shutil.copytree(author.project / "data", tmp_path / "work" / "data")
    (tmp_path / "tmp").mkdir()
    shutil.copy(author.home / "numbers.txt", tmp_path)
    return {"cwd": tmp_path / "work", "env": {"HOME": str(tmp_path), "TMPDIR": str(tmp_path / "tmp")}}


def test_the_commands_that_read_take_it(as_author, archive, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for words in (["show"], ["ls"], ["diff", str(as_author.run), "--ignore", "read"]):
        assert main([*words, str(archive)]) == 0
        assert str(archive) in capsys.readouterr().out
    assert main(["report", str(archive)]) == 0
    assert f"toolkit reproduce {archive}" in (tmp_path / "report.html").read_text()
    record = library.open_run(archive)
    assert (record.path, record.metrics()[:-1]) == (archive, library.open_run(as_author.run).metrics()[:-1])


def test_the_commands_that_write_say_how_to_unpack_it(as_author, archive, tmp_path, capsys):
    for command in ("resume", "mirror"):
        assert main([command, str(archive)]) == 2
        assert f"toolkit unpack {archive} DIR" in capsys.readouterr().err
    assert main(["unpack", str(archive), str(tmp_path / "new" / "a")]) == 0
    assert show(tmp_path / "new" / "a")["digest"] == show(archive)["digest"]
    before = files_of(tmp_path)
    assert main(["unpack", str(archive), str(tmp_path / "new")]) == 2
    assert files_of(tmp_path) == before


def test_another_user_reproduces_it_from_their_own_folders(author, archive, reader):
    said = toolkit("reproduce", archive, "nproc=1", "--run-dir", "again", **reader).output
    assert "Not as recorded" not in said
    assert show(reader["cwd"] / "again")["digest"] == show(author.run)["digest"]
    assert rows(reader["cwd"] / "again")[-1]["read"] == f"{reader['env']['HOME']}/numbers.txt"


@pytest.mark.long
def test_another_user_verifies_evaluates_and_resumes_it(archive, reader):
    assert "Verified: the stored files are sound too." in toolkit("verify", archive, **reader).output
    toolkit("eval", archive, "nproc=1", **reader)
    assert "read" in rows(reader["cwd"] / "runs" / "a.zip-output" / "eval-step2")[-1]
    toolkit("unpack", archive, "mine", **reader)
    toolkit("resume", "mine", "steps=8", **reader)
    assert (show(reader["cwd"] / "mine")["step"], show(reader["cwd"] / "mine")["guarantee"]) == (8, "exact")
    assert not list((reader["cwd"].parent / "tmp").glob("toolkit-unpacked-*"))


@pytest.mark.long
@pytest.mark.parametrize("how", ["branch", "init_from"])
def test_a_run_comes_from_it_and_is_packed_with_what_it_inherited(author, archive, reader, how):
    work = reader["cwd"]
    if how == "branch":
        toolkit("branch", archive, "--step", 2, "run_dir=child", **reader)
        assert show(work / "child")["digest"] == show(archive)["digest"]
    else:
        shutil.copy(author.project / "line.py", work)
        (work / "line.yaml").write_text("entry: line.main\nsteps: 2\nnumbers: ../numbers.txt\ndata: {root: data}")
        shutil.copy(archive, work)
        toolkit("train", "line.yaml", "init_from=a.zip", "nproc=1", "run_dir=child", **reader)
        assert rows(work / "child")[0]["loss"] < rows(author.run)[0]["loss"]
        (work / "a.zip").unlink()
    toolkit("pack", "child", "-o", "child.zip", **reader)
    shutil.rmtree(work / "child")
    assert "Reproduced" in toolkit("reproduce", "child.zip", "nproc=1", **reader).output


@pytest.mark.long
def test_a_script_repeats_from_its_archive_once_its_project_is_gone(tmp_path, reader):
    (project := tmp_path / "project").mkdir()
    (project / "count.txt").write_text("3")
    (project / "draw.py").write_text(
        "import random, sys, yaml\ncount = int(open('count.txt').read())\nopen('count.txt', 'w').write('4')\n"
        "open(sys.argv[1], 'w').write(str([random.random() for _ in range(count)]))\n"
    )
    toolkit("run", "--", sys.executable, "draw.py", project / "out.txt", cwd=project)
    toolkit("pack", "latest", "-o", tmp_path / "script.tgz", cwd=project)
    shutil.rmtree(project)
    assert "Equal bits in each file" in toolkit("verify", tmp_path / "script.tgz", **reader).output


@pytest.mark.parametrize(("seed", "wrapper"), [(0, ""), long(1, "./"), long(2, "run/"), (3, "from Zoé/the run/")])
def test_it_opens_after_another_program_has_zipped_it_again(archive, tmp_path, seed, wrapper):
    with zipfile.ZipFile(archive) as opened:
        files = {name.partition("/")[2]: opened.read(name) for name in opened.namelist()}
    members = {wrapper + name: content for name, content in files.items()}
    members |= {f"{name.rpartition('/')[0]}/": b"" for name in members if "/" in name}
    members |= {f"__MACOSX/{wrapper}._pack.json": b"\0", f"{wrapper}source/.DS_Store": b"\0", "Thumbs.db": b"\0"}
    with zipfile.ZipFile(tmp_path / "again.zip", "w") as again:
        for name in random.Random(seed).sample(list(members), len(members)):
            again.writestr(unicodedata.normalize("NFD", name), members[name])
    unpack(archive, tmp_path / "a")
    unpack(tmp_path / "again.zip", tmp_path / "b")
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")


@pytest.mark.parametrize("command", ["zip -qr ../again *", long("tar czf ../again.zip .")])
def test_what_verify_found_travels_with_it_and_may_grow(as_author, tmp_path, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"needs {command.split()[0]}")
    run = shutil.copytree(as_author.run, tmp_path / "run")
    (run / "verified.jsonl").write_text('{"outcome": "first"}\n')
    (run / "größe.txt").write_text("1")
    assert main(["pack", str(run), "-o", str(tmp_path / "a.zip")]) == 0
    shutil.unpack_archive(tmp_path / "a.zip", tmp_path / "by hand")
    (findings,) = tmp_path.glob("by hand/*/verified.jsonl")
    with findings.open("a") as file:
        file.write('{"outcome": "second"}\n')
    subprocess.run(command, shell=True, cwd=tmp_path / "by hand", check=True)
    unpack(tmp_path / "again.zip", tmp_path / "theirs")
    assert (tmp_path / "theirs" / "verified.jsonl").read_text() == '{"outcome": "first"}\n{"outcome": "second"}\n'
    assert (tmp_path / "theirs" / "größe.txt").read_text() == "1"


def test_a_zip_of_two_runs_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as both:
        for name in ("a/pack.json", "b/pack.json"):
            both.writestr(name, "{}")
    with pytest.raises(ToolkitError, match="several runs, such as a/ and b/"):
        unpack(tmp_path / "both.zip", tmp_path / "target")


def tar_of(path, files, *extra):
    """An archive whose index lists `files`. `extra` are its other members' headers."""
    index = {"format": 1, "requirements": {"packages": {}, "local": {}}, "scrubbed": [], "files": files}
    first = tarfile.TarInfo("run/pack.json")
    first.size = len(content := json.dumps(index).encode())
    with tarfile.open(path, "w") as opened:
        opened.addfile(first, io.BytesIO(content))
        for header in extra:
            opened.addfile(header)
    return path


def link_to(name, target):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = tarfile.SYMTYPE, target
    return header


EMPTY = {"size": 0, "sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"}


@pytest.mark.parametrize(
    ("files", "extra", "message"),
    [
        ({"../../out": EMPTY}, [tarfile.TarInfo("run/../../out")], "leads outside"),
        ({"/out": EMPTY}, [tarfile.TarInfo("run//out")], "leads outside"),
        ({"a": EMPTY | {"same_as": "../../bad.tar"}}, [], "leads outside"),
        ({}, [tarfile.TarInfo("../out")], "holds no run"),
        ({"a": EMPTY, "a/out": EMPTY}, [link_to("run/a", "../.."), tarfile.TarInfo("run/a/out")], "a does not match"),
        ({"a": EMPTY}, [], "it lacks a"),
        ({"a": EMPTY}, [tarfile.TarInfo("run/a")], "holds no run"),
        ({"a": EMPTY | {"size": 2**40}}, [], "too large"),
    ],
)
def test_an_unsound_archive_is_refused_and_nothing_is_written(tmp_path, files, extra, message):
    bad = tar_of(tmp_path / "bad.tar", files, *extra)
    with pytest.raises(ToolkitError, match=message):
        unpack(bad, tmp_path / "target")
    assert list(tmp_path.iterdir()) == [bad]


def test_a_damaged_or_foreign_file_gets_one_message(archive, tmp_path, capsys):
    whole = archive.read_bytes()
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as other:
        other.writestr("a.txt", "a")
    flipped = whole[: 2**22] + bytes([whole[2**22] ^ 1]) + whole[2**22 + 1 :]
    for content in (
        b"",
        b"text",
        whole[:-1000],
        flipped,
        b"\x1f\x8b\x08garbled",
        (tmp_path / "other.zip").read_bytes(),
    ):
        (tmp_path / "bad").write_bytes(content)
        assert main(["show", str(tmp_path / "bad")]) == 2
        assert "is damaged, or is not a run that toolkit pack wrote" in capsys.readouterr().err


def test_shared_files_count_toward_the_size_once_they_hold_placeholders(tmp_path):
    file = {"size": 2**27, "sha256": ""}
    files = {"a": file, "b": file | {"same_as": "a"}, "c": file | {"same_as": "a"}}
    index = Index(format=1, requirements={"packages": {}, "local": {}}, scrubbed=[], files=files)
    require_plausible_size(index, 1000, tmp_path)
    with pytest.raises(ToolkitError, match="is too large"):
        require_plausible_size(index.model_copy(update={"scrubbed": list(files)}), 1000, tmp_path)
