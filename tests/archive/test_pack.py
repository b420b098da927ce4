"""What goes into an archive, and what must not."""

import json
import shutil
import tarfile
import tomllib
import zipfile
from dataclasses import replace

import pytest
from safetensors.numpy import save

import toolkit as library
from toolkit.archive.pack import pack
from toolkit.archive.private import Private
from toolkit.archive.requirements import OWN_NEEDS, requirements_of
from toolkit.commands.init_from import parent_at
from toolkit.config.keys import identity
from toolkit.errors import ToolkitError
from toolkit.record.files import sha256_of
from toolkit.record.find import find_run
from toolkit.record.folder import BRANCH, INIT_FROM, RunFolder
from toolkit.record.inheritance import hold
from toolkit.record.integrity import stored_problems
from toolkit.record.provenance.machine import package_name
from toolkit.replay.replayer import begin_copy

from harness import ROOT, edit_json, files_of, long, show, toolkit

FORMAT_1 = ROOT / "tests" / "release" / "stored" / "format-1"


def members(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name.partition("/")[2]: opened.read(name) for name in opened.namelist()}


def packed(run, target, **options):
    said = []
    pack(RunFolder(run), target, said.append, **options)
    return "\n".join(said)


@pytest.fixture
def old_run(tmp_path):
    """Made by ada, on the host laptop, in /home/ada/line."""
    return shutil.copytree(FORMAT_1, tmp_path / "old")


def add_source(run, name, text):
    (run / "source" / name).write_text(text)
    edit_json(run / "source.json", lambda index: index["files"].update({name: sha256_of(run / "source" / name)}))


def test_it_names_nobody(author, archive):
    everything = b"\n".join(name.encode() + content for name, content in members(archive).items()).lower()
    for text in ("zelda", "hyrule", "kakariko", "triforce", "my proj", str(author.home.parent), "a1b2c3"):
        assert text.lower().encode() not in everything
    said = (author.home / "said.txt").read_text()
    assert "settings: run_dir, tags, wandb.entity, numbers, data.root, contact" in said
    assert "source/project/line.yaml" in said
    assert "is not the code" not in said


def test_it_holds_what_a_rerun_needs_and_no_data(author, archive):
    found = members(archive)
    assert found["source/project/line.py"] == (author.project / "line.py").read_bytes()
    assert found["toolkit-code/toolkit/reader.py"] == (ROOT / "toolkit" / "reader.py").read_bytes()
    assert "toolkit-code/toolkit/cfgs/toolkit_defaults.yaml" in found
    assert not [name for name in found if name.startswith(("logs", "output", ".")) or name.endswith("gain.txt")]
    assert sha256_of(author.project / "data" / "gain.txt").encode() in found["data.json"]
    lines = [line.partition("#")[0].strip() for line in found["requirements.txt"].decode().splitlines()]
    pins = dict(line.split("==") for line in lines if line)
    recorded = json.loads((author.run / "provenance" / "attempt-1.json").read_text())["packages"]
    assert pins == {name: recorded[name].partition("+")[0] for name in pins}
    assert {"torch", "numpy", "pyyaml", "sympy"} <= pins.keys()
    assert not {"toolkit", "ruff", "mypy"} & pins.keys()


def test_the_best_and_the_last_checkpoint_share_their_frozen_weights(author, archive):
    assert show(author.run)["checkpoints"] == [2, 4, 6]
    assert (show(archive)["checkpoints"], show(archive)["digest"]) == ([2, 6], show(author.run)["digest"])
    assert 2**23 < archive.stat().st_size < 1.2 * 2**23
    ours, theirs = (library.open_run(each).weights() for each in (archive, author.run))
    assert ours.keys() == theirs.keys() == {"weight", "bias", "frozen"}
    assert all(ours[name].equal(theirs[name]) for name in ours)


def test_the_scrubbed_record_is_sound_however_it_is_unpacked(as_author, tmp_path):
    packed(as_author.run, tmp_path / "last.zip", checkpoints=["last"])
    shutil.unpack_archive(tmp_path / "last.zip", tmp_path / "by hand")
    (by_hand,) = (tmp_path / "by hand").iterdir()
    assert RunFolder(by_hand).read_config()["numbers"] == "/ANONYMOUS_HOME/numbers.txt"
    assert stored_problems(RunFolder(by_hand)) == stored_problems(find_run(str(tmp_path / "last.zip"))) == []


def test_a_run_of_format_1_goes_into_a_tar_file_whose_headers_are_blank(old_run, tmp_path):
    shutil.copytree(old_run / "checkpoints" / "step-00000004", old_run / "parent" / "step-00000004")
    target = tmp_path / "of-ada.tar.gz"
    assert "The installed toolkit is not the code that made this run" in packed(old_run, target, checkpoints=["all"])
    assert target.read_bytes()[3:8] == bytes(5)  # gzip's flags, which would announce a name, and its time
    with tarfile.open(target) as opened:
        assert {(each.uname, each.gname, each.uid, each.mtime) for each in opened} == {("", "", 0, 0)}
        assert "f87359b3/parent/step-00000004/model.safetensors" in opened.getnames()
    assert (show(target)["checkpoints"], show(target)["digest"]) == ([4, 6], show(old_run)["digest"])
    assert stored_problems(find_run(str(target))) == []


def test_links_are_not_followed(old_run, tmp_path):
    (tmp_path / "patients").mkdir()
    (tmp_path / "patients" / "a.csv").write_text("private")
    (old_run / "folder").symlink_to(tmp_path / "patients")
    (old_run / "file.csv").symlink_to(tmp_path / "patients" / "a.csv")
    assert "left out: file.csv, folder" in packed(old_run, tmp_path / "a.zip")
    assert b"private" not in members(tmp_path / "a.zip").values()
    (old_run / "checkpoints").symlink_to((old_run / "checkpoints").rename(tmp_path / "scratch"))
    with pytest.raises(ToolkitError, match="are links: checkpoints"):
        packed(old_run, tmp_path / "b.zip")


def test_a_secret_that_an_earlier_release_stored_is_not_packed(old_run, tmp_path):
    stored = {"password_prod": "sword-Zq7", "auth": "bob:fish-Zq7"}
    edit_json(old_run / "hparams.json", lambda config: config.update(stored))
    config = RunFolder(old_run).read_config()
    edit_json(old_run / "manifest.json", lambda manifest: manifest.update(identity=identity(config)))
    add_source(old_run, "project/line.yaml", json.dumps(stored | {"unused": {"dbpassword": "word Zq7"}}))
    packed(old_run, tmp_path / "a.zip")
    assert [name for name, content in members(tmp_path / "a.zip").items() if b"Zq7" in content] == []


def test_code_that_names_its_author_is_refused_until_it_may_be_rewritten(old_run, tmp_path):
    token = "hf_" + "Zx81Qw" * 6
    add_source(old_run, "project/paths.py", f'# By Ada\nDATA = "/home/ada/sets"\nlogin("{token}")\n')
    with pytest.raises(ToolkitError) as refusal:
        packed(old_run, tmp_path / "a.zip")
    for text in ("paths.py:1 holds the name 'Ada'", ":2 holds the home folder '/home/ada'", ":3 holds a secret"):
        assert text in str(refusal.value)
    assert token not in str(refusal.value)
    assert list(tmp_path.iterdir()) == [old_run]
    assert "source/project/paths.py" in packed(old_run, tmp_path / "a.zip", redact_code=True, keep=["Ada"])
    expected = b'# By Ada\nDATA = "/ANONYMOUS_HOME/sets"\nlogin("anonymous")\n'
    assert members(tmp_path / "a.zip")["source/project/paths.py"] == expected
    assert token in (old_run / "source" / "project" / "paths.py").read_text()
    assert stored_problems(find_run(str(tmp_path / "a.zip"))) == []


@pytest.mark.long
def test_a_name_in_a_kept_vocabulary_is_not_replaced_unasked(old_run, tmp_path):
    words = json.dumps({"words": json.dumps(["ad", "ada"])})
    last = RunFolder(old_run).checkpoints.at(6)
    (last.path / "kept-values.json").write_text(words)
    last.index["files"]["kept-values.json"] = sha256_of(last.path / "kept-values.json")
    last.amend(last.index["row"], last.index["latest"])
    (old_run / "words.json").write_text(words)
    with pytest.raises(ToolkitError, match=r"kept-values.json:1 holds the name 'ada'\n.*--redact-code"):
        packed(old_run, tmp_path / "a.zip")
    packed(old_run, tmp_path / "a.zip", keep=["ada"])
    assert members(tmp_path / "a.zip")["checkpoints/step-00000006/kept-values.json"] == words.encode()
    assert "kept-values.json, words.json" in packed(old_run, tmp_path / "b.zip", redact_code=True)
    assert stored_problems(find_run(str(tmp_path / "b.zip"))) == []


def test_the_scan_sees_what_scrubbing_cannot_change(as_author, old_run, tmp_path):
    (old_run / "ada.txt").write_text("nothing")
    (old_run / "header.bin").write_bytes(save({}, {"made in": "/scratch/ada/runs"}))
    (old_run / "deep.bin").write_bytes(bytes(2**21) + bytes(as_author.home))
    with pytest.raises(ToolkitError) as refusal:
        packed(old_run, tmp_path / "a.zip")
    for text in ("the name of ada.txt holds", "header.bin holds the name 'ada'", "deep.bin holds the home folder"):
        assert text in str(refusal.value)


@pytest.mark.parametrize("how", ["parent", long("original")])
def test_it_names_nobody_who_made_the_run_that_this_one_comes_from(old_run, tmp_path, how):
    theirs = RunFolder(shutil.copytree(old_run, tmp_path / "theirs"))
    edit_json(theirs.path / "manifest.json", lambda each: each["attempts"][0].update(user="impa", host="sheikah3"))
    ours = RunFolder(old_run).read_manifest()
    if how == "parent":
        heir = replace(ours, parent=parent_at(INIT_FROM, theirs.read_manifest(), hold(theirs, "last")))
    else:
        (tmp_path / "copy").mkdir()
        heir = replace(begin_copy(theirs, RunFolder(tmp_path / "copy")), attempts=ours.attempts)
    grandchild = replace(ours, parent=parent_at(BRANCH, heir, hold(theirs, "last")))
    add_source(old_run, "project/site.yaml", "{data: /scratch/impa/sets, server: sheikah3}")
    for number, manifest in enumerate((heir, grandchild)):
        RunFolder(old_run).write_manifest(manifest)
        packed(old_run, target := tmp_path / f"{number}.zip")
        found = members(target)
        assert found["source/project/site.yaml"] == b"{data: /scratch/ANONYMOUS_USER/sets, server: anonymous}"
        assert b"makers" not in found["manifest.json"]


@pytest.mark.parametrize(
    ("note", "kept"), [("", "2026-03-01T03:15:00+00:00"), long("${now:%H}", "2026-03-01T09:00:00+05:45")]
)
def test_it_tells_no_time_zone_that_a_rerun_can_do_without_and_no_unused_package(old_run, tmp_path, note, kept):
    (old_run / "cfgs" / "hydra-job.json").write_text('{"started": "2026-03-01T09:00:00+05:45"}')
    edit_json(old_run / "hparams.json", lambda config: config.update(tags=[note]))
    edit_json(old_run / "provenance/attempt-1.json", lambda each: each.update(local_packages=["our-labs-viewer"]))
    packed(old_run, tmp_path / "a.zip")
    found = members(tmp_path / "a.zip")
    assert json.loads(found["cfgs/hydra-job.json"])["started"] == kept
    assert json.loads(found["provenance/attempt-1.json"])["local_packages"] == []


def test_an_inherited_output_may_be_called_as_a_checkpoints_index_is(old_run, tmp_path):
    (old_run / "parent" / "output").mkdir(parents=True)
    (old_run / "parent" / "output" / "checkpoint.json").write_text('{"best": "/home/ada/best.pt"}')
    packed(old_run, tmp_path / "a.zip")
    assert members(tmp_path / "a.zip")["parent/output/checkpoint.json"] == b'{"best": "/ANONYMOUS_HOME/best.pt"}'


def test_ordinary_code_and_ordinary_names_are_left_alone(old_run):
    edit_json(old_run / "manifest.json", lambda manifest: manifest["attempts"][0].update(user="max"))
    private = Private(RunFolder(old_run))
    harmless = (
        "y = xs@self.wq + max(adam, adapter)\n- optim@model.optimizer\nf(api_key=args.key2)\ntoken = '<extra_id_0>'"
    )
    assert private.scrub(harmless) == harmless
    assert private.scrub("max /scratch/max/a ~max") == "max /scratch/ANONYMOUS_USER/a ~ANONYMOUS_USER"
    assert private.scrub('"x\\nLaptop:/home/ada/line/a"') == '"x\\nanonymous:/ANONYMOUS_PROJECT/a"'
    assert private.scrub('PASSWORD = "c0rrect-h0rse"') == 'PASSWORD = "anonymous"'


def test_packing_does_not_hide_damage_or_replace_a_file(old_run, tmp_path):
    (tmp_path / "taken.zip").write_text("mine")
    with pytest.raises(ToolkitError, match="exists already"):
        packed(old_run, tmp_path / "taken.zip")
    with pytest.raises(ToolkitError, match="no sound checkpoint '5'"):
        packed(old_run, tmp_path / "a.zip", checkpoints=["5"])
    edit_json(old_run / "hparams.json", lambda config: config.update(lr="/home/ada"))
    with pytest.raises(ToolkitError, match="is not the config that the run was made with"):
        packed(old_run, tmp_path / "a.zip")


def test_the_requirements_cover_all_that_toolkit_depends_on():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {package_name(each.partition(">")[0]) for each in declared} <= set(OWN_NEEDS)


@pytest.mark.parametrize("origins", [{}, {"local_packages": ["lab-tools"]}], ids=["unknown", "recorded"])
def test_a_private_package_that_is_gone_is_never_asked_of_an_index(old_run, origins):
    def with_it(provenance):
        provenance.update(origins, packages=provenance["packages"] | {"lab-tools": "1.0"})

    edit_json(old_run / "provenance/attempt-2.json", with_it)
    requirements = requirements_of(RunFolder(old_run))
    assert "lab-tools" in requirements.local.keys() - requirements.packages.keys()


def test_code_with_a_typed_secret_runs_for_a_stranger_once_it_is_redacted(project, tmp_path):
    with (project / "tricky.py").open("a") as code:
        code.write('API_KEY = "zq81x7w2k9"\n')
    (project / "letter to the dean.pdf").touch()
    (project / "patients.json").write_text("[]")
    toolkit("train", "tricky", "steps=2", "nproc=1", "run_dir=runs/a", cwd=project)
    assert [name for name, content in files_of(project / "runs").items() if b"zq81x7w2k9" in content] == []
    said = packed(project / "runs/a", tmp_path / "a.zip")
    assert "source/project/tricky.py, so only someone" in said
    assert "may hold data: source/project/patients.json" in said
    assert "only someone" not in packed(project / "runs/a", tmp_path / "b.zip", redact_code=True)
    assert [name for name, content in members(tmp_path / "b.zip").items() if b"the dean" in content] == []
    (elsewhere := tmp_path / "elsewhere").mkdir()
    toolkit("verify", tmp_path / "b.zip", "nproc=1", cwd=elsewhere)
