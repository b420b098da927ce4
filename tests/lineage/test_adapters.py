"""`init_from` into a model of another form gives the parent's loss, or is refused."""

import shutil
from pathlib import Path

import pytest

from toolkit import open_run

from harness import assert_same_run, copy_as_if_killed, refused, toolkit

CHILD = ("train", "adapting.yaml", "init_from=parent", "seed=1")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = shutil.copytree(Path(__file__).with_name("project"), tmp_path_factory.mktemp("adapting") / "project")
    toolkit("train", "adapting.yaml", "run_dir=parent", cwd=folder)
    return folder


def test_each_form_starts_at_the_parents_loss_or_is_refused(project):
    toolkit(*CHILD, "entry=adapting.child", "run_dir=child", cwd=project)
    found, losses = open_run(project / "child").result, open_run(project / "parent").result["last"]
    causes = dict.fromkeys(("pissa", "olora", "dora", "prompt"), "adapter 'default' was made from the weights")
    causes |= dict.fromkeys(("normed", "pruned"), "it computes lm_head.weight from")
    causes["tokens"] = "it computes model.embed_tokens.weight from"
    causes["tied"] = "tied.model.embed_tokens.weight and tied.lm_head.weight are tied"
    for name, cause in causes.items():
        assert cause in str(found.pop(name)), name
    assert found == {name: loss for name, loss in losses.items() if name not in causes}


@pytest.mark.long
def test_the_way_that_the_refusal_names_gives_the_parents_loss(project):
    toolkit(*CHILD, "entry=adapting.load_first", "checkpoint.every=1", "run_dir=first", cwd=project)
    loss = open_run(project / "parent").result["last"]["pissa"]
    assert open_run(project / "first").result["first"]["adapted"] == pytest.approx(loss, rel=1e-5)
    toolkit("resume", copy_as_if_killed(project / "first", project / "copy"), cwd=project)
    assert_same_run(project / "copy", project / "first")
    toolkit(*CHILD, "entry=adapting.load_first", "backend=fsdp", "nproc=2", "run_dir=sharded", cwd=project)
    assert_same_run(project / "sharded", project / "first")


@pytest.mark.long
def test_sharded_weights_get_the_same_verdicts(project):
    toolkit(*CHILD, "entry=adapting.child", "run_dir=whole", cwd=project)
    toolkit(*CHILD, "entry=adapting.child", "backend=fsdp", "nproc=2", "run_dir=cut", cwd=project)
    assert open_run(project / "cut").result == open_run(project / "whole").result


@pytest.mark.long
def test_a_tie_between_two_modules_is_refused_too(project):
    said = refused(*CHILD, "entry=adapting.sharing", cwd=project)
    assert "lora.lm_head.weight and saved.0.lm_head.weight are tied" in said
