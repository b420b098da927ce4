"""Frozen weights are stored once and seldom read, and no change to them is lost."""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from toolkit import open_run
from toolkit.core.checkpoint import fingerprint
from toolkit.core.checkpoint.frozen import WORTH_KEEPING
from toolkit.record.checkpoints import Checkpoints
from toolkit.record.files import link_or_copy
from toolkit.record.formats import Format

from harness import assert_same_run, copy_as_if_killed, long, toolkit

# The layer has 9.6 MB. Step 5 edits it through `.data`, and step 9 unfreezes it.
TRAIN = ("train", "cut.yaml", "width=600000", "head=true", "edit_at=5", "unfreeze_at=9", "steps=10")


@pytest.fixture(scope="module")
def straight(project):
    toolkit(*TRAIN, "run_dir=straight", cwd=project)
    return project / "straight"


def large_files(run, step, stem="model"):
    files = Checkpoints(run / "checkpoints").at(step).tensor_files(stem)
    return {each.stat().st_ino for each in files if each.stat().st_size > 10**6}


def test_they_are_stored_once_until_they_change(straight):
    assert large_files(straight, 2) == large_files(straight, 4) != large_files(straight, 6)
    assert large_files(straight, 2, "head") == large_files(straight, 4, "head")
    before, edited, later, trained = (open_run(straight).weights(checkpoint=k)["base.weight"] for k in (4, 6, 8, 10))
    assert (before != edited).nonzero().tolist() == [[599_999, 2]]
    assert torch.equal(edited, later)
    assert not torch.equal(later, trained)


def test_an_average_keeps_its_one_file_and_every_change(straight):
    assert [each.name for each in straight.glob("checkpoints/*2/average*")] == ["average.safetensors"]
    second, fourth = (open_run(straight).weights("average", step)["base.bias"] for step in (2, 4))
    assert not torch.equal(second, fourth)


@pytest.mark.parametrize(
    ("reading", "flip_at", "layout"),
    [("at_once", 3, ()), long("aside", 3, ()), long("aside", 9, ()), long("aside", 9, ("backend=fsdp", "nproc=2"))],
)
def test_a_bit_that_flips_on_the_disk_is_mended(project, tmp_path, reading, flip_at, layout):
    planted = (f"+reading={reading}", f"+flip_at={flip_at}", *layout, f"run_dir={tmp_path}/run")
    said = toolkit("train", "cut.yaml", "entry=rotting.main", "steps=10", *planted, cwd=project).output
    found_in = {("at_once", 3): 2, ("aside", 3): 4, ("aside", 9): 8}[reading, flip_at]
    assert said.count("is damaged") == said.count(f"step-{found_in:08d} is damaged") == 1
    assert [each.damage() for each in Checkpoints(tmp_path / "run/checkpoints").newest_first()] == [None] * 5
    assert large_files(tmp_path / "run", 2) == large_files(tmp_path / "run", 10)


def test_a_resume_after_an_edit_gives_the_same_fingerprints(project, straight):
    run = copy_as_if_killed(straight, project / "resumed")
    shutil.rmtree(run / "checkpoints" / "step-00000008")
    toolkit("resume", run, cwd=project)
    assert_same_run(run, straight)


@pytest.mark.long
def test_sharded_ones_are_stored_once_too_and_across_backends(project, straight):
    run = project / "sharded"
    toolkit(*TRAIN, "nproc=3", f"run_dir={run}", cwd=project, env={"CUT": "1", "FAULT": "kill 4 1"}, code=1)
    toolkit("resume", run, "nproc=2", cwd=project, env={"CUT": "1", "FAULT": "kill 8 1"}, code=1)
    toolkit("resume", run, "nproc=1", cwd=project)
    assert large_files(run, 2) == large_files(run, 4)
    assert_same_run(run, straight)


@pytest.mark.long
def test_fsdp_stores_them_once_and_gives_the_same_fingerprints(project, straight):
    run = project / "fsdp"
    toolkit(*TRAIN, "backend=fsdp", "nproc=2", f"run_dir={run}", cwd=project)
    assert large_files(run, 2) == large_files(run, 4) != large_files(run, 6)
    assert_same_run(run, straight)


def test_steps_read_them_seldom_unless_they_change(monkeypatch):
    module, read = nn.Linear(WORTH_KEEPING // 4, 1, bias=False).requires_grad_(False), set()
    context = SimpleNamespace(job=SimpleNamespace(format=Format(2)), world=None)
    context.follow_weights = lambda: {"teacher": [module.weight]}

    def noting(parts, begin_checksum=fingerprint.begin_checksum):
        read.update(context.step for weights, _ in parts if weights)
        return begin_checksum(parts)

    monkeypatch.setattr(fingerprint, "begin_checksum", noting)
    fingerprints = fingerprint.Fingerprint(context, {})
    for context.step in range(1, 70):
        module.weight.data[0, 0] += context.step == 10
        fingerprints.take({})
    assert read == {1, 2, 4, 8, *range(16, 33), 64}


def test_a_file_is_copied_where_it_cannot_be_linked(tmp_path):
    (tmp_path / "weights").write_bytes(b"weights")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_disk:
        link_or_copy(tmp_path / "weights", Path(other_disk, "weights"))
        assert Path(other_disk, "weights").read_bytes() == b"weights"
