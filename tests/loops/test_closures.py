"""L-BFGS and SAM."""

import json

import pytest

from harness import long, rows


def test_both_give_one_digest_and_move_batch_norm_once_a_step(loops):
    run = loops.through_kills("closures.both", [5])
    assert [(row["sam/passes"], row["sam/evaluations"]) for row in rows(run)] == [(step, 2) for step in range(1, 7)]
    assert min(row["lbfgs/evaluations"] for row in rows(run)) > 2


@pytest.mark.parametrize("backend", ["exact", long("ddp")])
def test_both_take_the_steps_of_plain_torch_in_as_many_passes(loops, backend):
    run = loops.train("closures.against_plain_torch", "nproc=2", "precision=fp64", f"backend={backend}")
    as_plain = [pytest.approx(0, abs=1e-12), 0]
    assert json.loads((run / "result.json").read_text()) == {"sam": as_plain, "lbfgs": as_plain}


@pytest.mark.long
@pytest.mark.parametrize("marker", ["torch.optim.LBFGS", "class SAM"])
def test_the_manuals_recipes_learn_to_one_digest(loops, marker):
    run = loops.through_kills(loops.recipe(marker), [5])
    assert rows(run)[-1]["loss"] < 0.5 * rows(run)[0]["loss"]
    assert "Verified" in loops.toolkit("verify", run).output


@pytest.mark.long
@pytest.mark.parametrize("setting", ["backend=fsdp", "precision=fp16"])
def test_what_cannot_work_is_refused_by_name(loops, setting):
    assert f"The Wrapping of 'sam' takes a closure, but {setting}" in loops.refused("closures.both", setting)
