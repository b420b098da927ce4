"""A branch's output/ holds the parent's files as of the checkpoint."""

import json
import os
import random
import shutil

import pytest

from toolkit.record import output_files
from toolkit.record.folder import RunFolder
from toolkit.record.output_files import Lost, OutputFiles, _key, begin_listing
from toolkit.replay.outputs import likely_outputs

from harness import ROOT, files_of, toolkit


def listed(root, earlier=None):
    return OutputFiles(**json.loads(json.dumps(vars(begin_listing(root, earlier)()))))


def test_a_branch_of_a_copy_with_other_times_gets_the_files_of_its_step(project):
    toolkit("train", "heir.yaml", "entry=writing.main", "steps=4", "checkpoint.every=2", "run_dir=a", cwd=project)
    copy = shutil.copytree(project / "a", project / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(project / "a")
    for path in copy.glob("output/**/*"):
        os.utime(path, (0, 0))
    said = toolkit("branch", copy, "--step", 2, "steps=3", "run_dir=b", cwd=project).output
    assert "starts without them: latest.txt\n" in said
    samples = {"samples/1.txt": b"sample 1", "samples/2.txt": b"sample 2", "newest": b"sample 2"}
    assert files_of(project / "b/parent/output") == samples | {"log.txt": b"1\n2\n"}
    assert (project / "b/output/log.txt").read_text() == "1\n2\n3\n"
    assert not [name for name, content in files_of(copy / "checkpoints").items() if b"log.txt" in content]
    shutil.rmtree(copy / "output")
    assert "lacks 5 of the files" in toolkit("branch", copy, "--step", 2, "run_dir=c", cwd=project).output


@pytest.mark.long
def test_a_checkpoint_without_a_list_gives_no_files(project):
    old = shutil.copytree(ROOT / "tests/release/stored/format-1", project / "old")
    (old / "output").mkdir(exist_ok=True)
    (old / "output/export.txt").write_text("of some step")
    os.utime(old / "output/export.txt", (0, 0))
    assert "output/ starts empty" in toolkit("branch", old, "--step", 4, "run_dir=b", cwd=project).output
    assert files_of(project / "b/output") == {}


@pytest.mark.parametrize("seed", range(5))
def test_each_list_gives_its_own_files_or_names_them(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(output_files, "_HASHED_AT_ONCE", 8)
    dice, root, history = random.Random(seed), tmp_path / "output", []
    (root / "deep" / "empty").mkdir(parents=True)
    names = ["a", "deep/b", "é c", os.fsdecode(b"\xff"), ".hidden"]
    for _ in range(8):
        for name in dice.sample(names, 2):
            if mode := dice.choice(["ab", "ab", "wb", None]):
                with (root / name).open(mode) as file:
                    file.write(dice.randbytes(dice.randrange(6)))
            else:
                (root / name).unlink(missing_ok=True)
        history.append((listed(root, history[-1][0] if history else None), files_of(root)))
    now = files_of(root)
    for number, (outputs, then) in enumerate(history):
        lost = outputs.copy([root], target := tmp_path / str(number))
        kept = {name: content for name, content in then.items() if name in now and now[name].startswith(content)}
        assert lost == Lost(sorted((then.keys() & now.keys()) - kept.keys()), len(then.keys() - now.keys()))
        assert files_of(target) == kept
        assert (target / "deep" / "empty").is_dir()


def test_a_file_is_read_again_only_if_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(output_files, "_SETTLED_NS", -(10**9))
    for name in "ab":
        (tmp_path / name).write_text("old")
    first = listed(tmp_path)
    first.files = dict.fromkeys(first.files, (3, "as noted"))
    (tmp_path / "b").write_text("newer")
    assert [key for key, (_, sha256) in listed(tmp_path, first).files.items() if sha256 == "as noted"] == [_key("a")]


def test_a_large_file_that_the_next_step_rewrites_is_not_taken_for_this_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(output_files, "_HASHED_AT_ONCE", 4)
    (root := tmp_path / "output").mkdir()
    (root / "large").write_text("step 1")
    finish = begin_listing(root, None)
    (root / "new").write_text("step 2")
    (root / "new").replace(root / "large")
    assert finish().files == {_key("large"): (6, None)}


def test_nothing_is_read_or_made_outside_the_folder(tmp_path):
    (root := tmp_path / "output").mkdir()
    (tmp_path / "private").write_text("x")
    (root / "out").symlink_to(tmp_path / "private")
    (root / "here").mkdir()
    (root / "here" / "again").symlink_to(root)
    outputs = listed(root)
    assert outputs.files == {}
    outputs.folders, outputs.links[_key("here")] = [], _key(".")  # a forged list
    (target := tmp_path / "branch").mkdir()
    assert outputs.copy([root], target) == Lost(["here/again", "out"], 0)
    assert [each.name for each in target.iterdir()] == ["here"]


@pytest.mark.long
def test_a_replay_gets_them_too(project):
    toolkit("train", "heir.yaml", "entry=writing.main", "steps=4", "checkpoint.every=2", "run_dir=a", cwd=project)
    for path in project.glob("a/output/**/*"):
        os.utime(path, (0, 0))
    likely_outputs(RunFolder(project / "a").checkpoints.at(2))[0].copy_to(project / "b")
    assert files_of(project / "b").keys() == {"samples/1.txt", "samples/2.txt", "newest", "log.txt"}
