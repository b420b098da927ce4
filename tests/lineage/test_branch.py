import json
import shutil

import pytest

from toolkit import open_run
from toolkit.record.folder import RunFolder

from harness import ROOT, assert_same_run, files_of, refused, rows, show, started, toolkit, wait_for_step


def branch(project, *arguments, **options):
    return toolkit("branch", *arguments, cwd=project, **options).output


def test_without_a_change_it_ends_on_its_parents_digest(project, parent):
    before = files_of(parent)
    branch(project, parent, "--step", 8, "nproc=2", "run_dir=child")
    child = project / "child"
    assert_same_run(child, parent)
    assert open_run(child).result == {"best": 4}
    assert files_of(parent) == before
    manifest, index = RunFolder(child).read_manifest(), RunFolder(parent).checkpoints.at(8).index
    assert manifest.id != manifest.parent.id == show(parent)["id"]
    assert (manifest.parent.step, manifest.parent.digest, manifest.parent.changes) == (8, index["digest"], [])
    weights = "checkpoints/step-00000008/model.safetensors"
    assert (child / "parent" / weights).samefile(parent / weights)
    assert "branch_digest" in refused("train", "heir.yaml", "run_dir=child", cwd=project)


def test_a_new_rate_holds_through_a_kill_and_without_the_parent(project, parent):
    earlier, child = rows(parent), project / "child"
    said = branch(project, parent, "--step", 8, "lr=0.01", "run_dir=child", env={"KILL_AT": "9"}, code=1)
    assert "optimizer.lr: was 0.05, is 0.01" in said
    shutil.rmtree(parent)
    toolkit("resume", child, cwd=project)
    assert rows(child)[:8] == earlier[:8]
    assert [row["lr"] for row in rows(child)[8:]] == [0.01] * 4
    assert show(child)["guarantee"] == "exact"
    toolkit("reproduce", child, "--run-dir", "again", cwd=project)
    assert_same_run(project / "again", child)


@pytest.mark.long
def test_a_branch_of_a_branch_verifies_alone(project, parent):
    branch(project, parent, "--step", 4, "lr=0.01", "run_dir=child")
    branch(project, "child", "--step", 4, "run_dir=same")
    assert_same_run(project / "same", project / "child")
    said = branch(project, "child", "--step", 8, "lr=0.02", "seed=1", "steps=16", "run_dir=grandchild")
    assert "other data than in the parent" in said
    grandchild = project / "grandchild"
    assert [row["lr"] for row in rows(grandchild)] == [0.05] * 4 + [0.01] * 4 + [0.02] * 8
    assert [each.step for each in RunFolder(grandchild).read_manifest().parent.lineage()] == [8, 4]
    for each in (parent, project / "child"):
        shutil.rmtree(each)
    assert "from step 9 to 16" in toolkit("verify", grandchild, "--from", "start", cwd=project).stdout
    toolkit("verify", grandchild, cwd=project)
    toolkit("reproduce", grandchild, "--run-dir", "again", cwd=project)
    shutil.rmtree(grandchild)
    toolkit("verify", "again", "--from", "start", "nproc=1", cwd=project)


@pytest.mark.long
def test_a_longer_branch_is_the_longer_run_and_can_be_extended(project, parent):
    toolkit("train", "heir.yaml", "steps=20", "run_dir=long", cwd=project)
    branch(project, parent, "steps=16", "run_dir=child")
    assert "finished already" in branch(project, parent, "steps=16", "run_dir=child")
    toolkit("resume", "child", "steps=20", cwd=project)
    assert_same_run(project / "child", project / "long")
    toolkit("verify", "child", "--from", "start", cwd=project)
    branch(project, parent, "run_dir=copy")
    assert_same_run(project / "copy", parent)


@pytest.mark.long
def test_a_live_run_that_prunes_can_be_branched(project):
    arguments = ("heir.yaml", "steps=100000", "checkpoint.every=1", "checkpoint.keep=1", "run_dir=live")
    with started("train", *arguments, cwd=project, env={"PAUSE": "0.01"}) as process:
        wait_for_step(project / "live", 6, process)
        with started("branch", "live", "run_dir=child", cwd=project) as branching:
            wait_for_step(project / "child", 1, branching)
            wait_for_step(project / "child", step := rows(project / "child")[-1]["step"] + 20, branching)
        wait_for_step(project / "live", step, process)
    assert RunFolder(project / "child").read_manifest().parent.step < step
    assert rows(project / "child")[:step] == rows(project / "live")[:step]


@pytest.mark.long
def test_edited_code_keeps_the_guarantee(project, parent):
    (project / "heir.py").write_text((project / "heir.py").read_text().replace("+= 0.01", "+= 0.5"))
    assert "branch --edited-source" in branch(project, parent, "--step", 8, "run_dir=same")
    assert_same_run(project / "same", parent)
    assert "source: edited heir.py" in branch(project, parent, "--step", 8, "--edited-source", "run_dir=edited")
    assert show(project / "edited")["digest"] != show(parent)["digest"]
    assert show(project / "edited")["guarantee"] == "exact"
    toolkit("verify", "edited", cwd=project)


@pytest.mark.long
def test_a_run_of_the_first_release_can_be_branched(project, tmp_path):
    release = tmp_path / "old"
    shutil.copytree(ROOT / "tests/release/stored/format-1", release)
    branch(project, release, "--step", 4, "lr=0.5", "run_dir=child")
    assert [row["lr"] for row in rows(project / "child")] == [0.1] * 4 + [0.5] * 2
    toolkit("verify", "child", cwd=project)


@pytest.mark.long
@pytest.mark.parametrize("start", ["start", "8"])
def test_a_replay_finds_the_best_checkpoint(project, parent, start):
    toolkit("verify", parent, "--from", start, "nproc=1", cwd=project)


def test_what_cannot_be_branched_is_refused_and_leaves_nothing(project, parent):
    def refusal(*arguments):
        return refused("branch", parent, *arguments, cwd=project)

    assert "one of the steps 2, 4, 8, 12" in refusal("--step", 5)
    assert "leaves it nothing to train" in refusal("lr=0.1")
    assert "init_from cannot be changed" in refusal("init_from=latest")
    index = parent / "checkpoints/step-00000008/checkpoint.json"
    (index.parent / next(iter(json.loads(index.read_text())["files"]))).write_text("x")
    assert "does not match its checksum" in refusal("--step", 8)
    assert [each.name for each in project.glob("runs/[!.]*")] == ["parent"]
