"""Models that grow and shrink."""

import pytest

from harness import long, rows, show


@pytest.mark.parametrize("kills", [[8], long([5, 8, 10])])
def test_a_model_that_changes_in_every_way_gives_one_digest(loops, kills):
    run = loops.through_kills("growing.in_every_way", kills)
    assert [row["size"] for row in rows(run)] == [42, 63, 54, 54, 57, 66, 66, 66, 81, 81]


@pytest.mark.long
def test_it_is_evaluated_and_verified_in_the_form_that_it_had(loops):
    run = loops.train("growing.in_every_way")
    loops.toolkit("eval", run, "nproc=2")
    assert rows(run / "output/eval-step10")[0]["final"] == rows(run)[-1]["final"]
    assert "Verified" in loops.toolkit("verify", run).output


@pytest.mark.long
def test_ddp_follows_it_too(loops):
    straight = loops.train("growing.in_every_way", "backend=ddp", "nproc=2", into="straight")
    run = loops.train("growing.in_every_way", "backend=ddp", "nproc=2", env={"KILL_AT": "8"}, code=1)
    loops.toolkit("resume", run)
    assert show(run)["digest"] == show(straight)["digest"]


@pytest.mark.long
def test_the_manuals_recipe_learns_to_one_digest(loops):
    run = loops.through_kills(loops.recipe("def keep_rows"), [8, 17])
    assert (rows(run)[-1]["count"], rows(run)[-1]["loss"] < 0.5 * rows(run)[0]["loss"]) == (14, True)
    assert "Verified" in loops.toolkit("verify", run).output


@pytest.mark.long
def test_the_best_weights_come_back_in_their_shapes(loops):
    recorded = rows(loops.train("growing.best_was_smaller"))
    assert (recorded[-1]["best"], recorded[-1]["rows"], recorded[-1]["best_sum"]) == (2, 6, recorded[1]["sum"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("+mistake=optimizer", "that its model no longer has"),
        ("+mistake=state", "that its model no longer has"),
        ("+mistake=attribute", "or has attributes"),
        ("+mistake=class", "changed the class of 'model.layers.0'"),
        ("+mistake=none backend=fsdp nproc=2", "backend=fsdp"),
        ("+mistake=resized backend=fsdp nproc=2", "backend=fsdp"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(loops, settings, cause):
    assert cause in loops.refused("growing.mistaken", *settings.split())
