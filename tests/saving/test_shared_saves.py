"""Ranks share the writing and reading of a checkpoint, and it comes out as if one had written it."""

import json

import pytest
import torch

from toolkit import open_run

from harness import long, refused, show, toolkit

CUT = {"CUT": "1"}


@pytest.fixture(scope="module")
def alone(project):
    toolkit("train", "cut.yaml", "run_dir=alone", cwd=project)
    return project / "alone"


def assert_same_checkpoints(run, reference):
    for each in reference.glob("checkpoints/*/digests.json"):
        assert (run / each.relative_to(reference)).read_text() == each.read_text()
    assert show(run)["digest"] == show(reference)["digest"]


def test_a_small_model_with_a_frozen_layer_has_one_file(alone):
    assert [each.name for each in alone.glob("checkpoints/*6/model*")] == ["model.safetensors"]


def test_a_rank_that_is_killed_in_a_save_leaves_no_checkpoint_and_others_go_on(project, alone):
    run = project / "killed"
    done = toolkit(
        "train", "cut.yaml", "nproc=3", f"run_dir={run}", cwd=project, env=CUT | {"FAULT": "kill 4 2"}, code=1
    )
    assert "Rank 2 was killed" in done.output
    assert show(run)["checkpoints"] == [2]
    toolkit("resume", run, "nproc=2", cwd=project, env=CUT)
    assert_same_checkpoints(run, alone)
    for step, count in ((2, 3), (6, 2)):
        folder = run / "checkpoints" / f"step-{step:08d}"
        places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert {*places.values()} == {f"model-0000{k + 1}-of-0000{count}.safetensors" for k in range(count)}
        ours, theirs = (open_run(each).weights(checkpoint=step) for each in (run, alone))
        assert ours.pop("_extra_state") == theirs.pop("_extra_state") == {"calls": step}
        assert places.keys() == theirs.keys()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["exact", long("fsdp")])
def test_an_exception_on_another_rank_spares_the_checkpoint_that_is_being_written(project, backend):
    command = ("train", "cut.yaml", "entry=cut.failing", "nproc=2", f"backend={backend}", f"run_dir=failed-{backend}")
    assert "Rank 1 failed" in toolkit(*command, cwd=project, code=1).output
    assert show(project / f"failed-{backend}")["checkpoints"] == [2]


def test_a_signal_during_the_last_shared_save_spares_it(project):
    toolkit("train", "cut.yaml", "entry=cut.signalled", "nproc=2", "backend=fsdp", "run_dir=late", cwd=project, code=75)
    assert show(project / "late")["checkpoints"] == [1]


@pytest.mark.long
def test_one_rank_s_full_disk_stops_the_run_and_a_plain_backend_goes_on(project, alone):
    run = project / "full"
    said = refused("train", "cut.yaml", "nproc=2", f"run_dir={run}", cwd=project, env=CUT | {"FAULT": "full 4 1"})
    assert "No space left on device: 'checkpoints/.partial-4/" in said
    assert [each.name for each in run.glob("checkpoints/*")] == ["step-00000002"]
    toolkit("resume", run, "nproc=1", cwd=project)
    assert_same_checkpoints(run, alone)
    toolkit("verify", run, "nproc=3", cwd=project, env=CUT)


def test_a_disk_that_fills_up_after_the_last_save_is_explained_and_a_resume_keeps_the_result(project):
    said = refused("train", "cut.yaml", "entry=cut.out_of_space", "run_dir=filled", cwd=project, env={"FULL": "1"})
    assert "The evaluation's result could not be written" in said
    toolkit("resume", "filled", cwd=project)
    assert json.loads((project / "filled/result.json").read_text()) == {"score": 1}


@pytest.mark.long
def test_from_pretrained_reads_a_checkpoint_in_several_files(project):
    import transformers

    toolkit("train", "cut.yaml", "entry=cut.language_model", "nproc=2", "run_dir=gpt", cwd=project)
    (folder,) = project.glob("gpt/checkpoints/*")
    assert len(list(folder.glob("model-*"))) == 2
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(dict(model.state_dict()), open_run(project / "gpt").weights(), rtol=0, atol=0)


@pytest.mark.long
def test_ranks_of_the_default_backend_share_a_large_optimizer_and_keep_one_file_of_weights(project):
    large = ("train", "cut.yaml", "width=2200000", "unfreeze_at=1", "steps=2")
    toolkit(*large, "run_dir=large-1", cwd=project)
    toolkit(*large, "nproc=2", "run_dir=large-2", cwd=project)
    names = {each.name for each in project.glob("large-2/checkpoints/*/*")}
    assert "model.safetensors" in names
    assert any(name.startswith("training-state-00002-of") for name in names)
    for run in ("large-1", "large-2"):
        toolkit("resume", run, "steps=3", cwd=project)
    assert_same_checkpoints(project / "large-2", project / "large-1")
