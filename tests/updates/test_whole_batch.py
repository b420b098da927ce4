"""A loss over the whole batch, and several optimizers on one model."""

import json

import pytest
import torch

from toolkit import ToolkitError
from toolkit.core.update.optimizers import as_one_optimizer

from harness import assert_same_run, code_block, rows, toolkit


def train(programs, *overrides):
    folder = programs / "-".join(overrides).replace("=", "_")
    toolkit("train", "whole_batch.yaml", *overrides, f"run_dir={folder}", cwd=programs)
    return folder


def test_both_match_plain_torch_and_give_one_digest_on_one_and_three_ranks(programs):
    run = train(programs, "nproc=3")
    assert len(rows(run)) == 3
    for row in rows(run):
        assert row["dropped"] > 0
        assert max(row["gradient"], abs(row["loss"])) < 1e-12
        assert row["weights"] == 0
    assert_same_run(run, train(programs, "nproc=1"))


@pytest.mark.long
def test_the_gradient_is_right_under_ddp_too(programs):
    assert max(row["gradient"] for row in rows(train(programs, "nproc=3", "backend=ddp"))) < 1e-12


@pytest.mark.long
@pytest.mark.parametrize("marker", ["combine=contrast", "def optimizers"])
def test_the_manuals_recipes_learn(tmp_path, marker):
    (tmp_path / "recipe.py").write_text(code_block("docs/guides/recipes.md", marker))
    (tmp_path / "recipe.yaml").write_text("entry: recipe.main\ntensorboard: false\nrun_dir: run\n")
    toolkit("train", "recipe.yaml", cwd=tmp_path)
    first, *_, last = rows(tmp_path / "run")
    assert last["loss"] < 0.8 * first["loss"]


def test_mistakes_with_combine_are_named(programs):
    messages = json.loads((train(programs, "entry=whole_batch.mistakes") / "result.json").read_text())
    causes = ["leading axis of samples", "cannot be joined", "no weight= beside combine=", "has no gradient"]
    assert [cause in (message or "") for cause, message in zip(causes, messages, strict=True)] == [True] * 4


def test_two_optimizers_may_not_share_a_parameter():
    shared = [torch.nn.Parameter(torch.ones(2))]
    with pytest.raises(ToolkitError, match="hold the same parameter"):
        as_one_optimizer("model", [torch.optim.SGD(shared), torch.optim.Adam(shared)])
