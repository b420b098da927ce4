"""Generators without a seed repeat, and a set-up's own seed counts."""

import json

import pytest

from harness import assert_same_run, long, refused, rows


def column(folder, name):
    return [row[name] for row in rows(folder) if name in row]


def test_unseeded_generators_give_one_run_on_any_layout_and_through_a_resume(train):
    straight = train("generators.everywhere")
    assert_same_run(train("generators.everywhere", "nproc=2", resume=["nproc=1", "workers=2"]), straight)
    names = ("at_import", "set_up", "in_step", "in_a_thread", "mapped", "after")
    draws = [each for name in names for each in column(straight, name)]
    assert len(set(draws)) == len(draws) == 3 + 3 * 8
    assert column(straight, "streamed")[:3] != column(straight, "streamed")[5:], "an epoch has the order of another"


@pytest.mark.parametrize("entry", ["entropy", long("libraries")])
def test_draws_follow_the_seed_and_names_stay_fresh(train, entry):
    first, again, other = (
        json.loads((train(f"generators.{entry}", f"seed={seed}") / "output/found.json").read_text())
        for seed in (0, 0, 1)
    )
    assert first["repeating"] == again["repeating"]
    assert len({*first["repeating"], *other["repeating"]}) == 2 * len(first["repeating"])
    assert not {*first["fresh"]} & {*again["fresh"]}


def test_rank_0_may_make_generators_for_itself(train):
    assert_same_run(train("generators.idle_generators", "way=made", "nproc=2"), train("generators.idle_generators"))


@pytest.mark.parametrize("step", [long(0), 7])
def test_a_generator_of_rank_0_that_shifts_a_shared_one_stops_the_run(programs, step):
    message = refused("train", "base.yaml", "entry=generators.out_of_turn", f"way={step}", "nproc=2", cwd=programs)
    lines = (programs / "generators.py").read_text().splitlines()
    assert "Rank 0 made a generator" in message
    assert f"generators, line {lines.index('            np.random.default_rng()') + 1}" in message


@pytest.fixture(scope="module")
def not_seeded(train):
    return train("generators.seeded")


@pytest.mark.parametrize("way", ["torch", long("numpy"), long("python"), long("helper"), long("transformers")])
def test_an_own_seed_changes_order_and_noise(train, not_seeded, way):
    runs = [not_seeded, *(train("generators.seeded", f"way={way}", f"own={own}") for own in (1, 2))]
    for name in ("noise", "order", "streamed"):
        assert len({column(each, name)[0] for each in runs}) == 3


@pytest.mark.parametrize("way", ["torch", long("'by rank, in two lines'")])
def test_an_own_seed_gives_one_run_on_any_layout_and_through_a_resume(train, way):
    moved = train("generators.seeded", f"way={way}", "nproc=2", "workers=1", resume=["nproc=1"])
    assert_same_run(moved, train("generators.seeded", f"way={way}"))


@pytest.mark.parametrize("way", ["late", long("by rank"), "within a library", long("for a cache")])
def test_other_seeds_leave_the_streams_alone(train, not_seeded, way):
    assert_same_run(train("generators.seeded", f"way={way}"), not_seeded)


def test_a_resume_keeps_a_seed_that_the_set_up_cannot_repeat(train):
    """The resume compares the steps after the stop, and would refuse others."""
    assert column(train("generators.seeded", "way=by the process", resume=[]), "step") == [*range(1, 9)]
