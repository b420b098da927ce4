"""The bytes between machines, which are simulated by telling the ranks of one launcher that they are on several."""

import functools

import pytest
from cluster.traffic import crossed, ring_all_reduce, ring_fsdp

import simulated
from harness import assert_same_run, long, toolkit


@pytest.fixture(scope="module")
def train(programs):
    @functools.cache
    def train(micro_batches, backend="exact", machines=(1,), device="cpu", steps=3):
        run = programs / f"run-{train.cache_info().misses}"
        layout = (f"nproc={sum(machines)}", f"machines={list(machines)}", f"micro_batches={micro_batches}")
        settings = (f"backend={backend}", f"device={device}", f"steps={steps}", f"run_dir={run}")
        cards = simulated.environment(cards=sum(machines)) if device == "cuda" else None
        toolkit("train", "crossing.yaml", *layout, *settings, cwd=programs, env=cards)
        return run

    return train


@pytest.mark.parametrize("backend", ["exact", "fsdp"])
def test_two_machines_of_four_ranks_send_less_than_a_ring_and_get_the_bits_of_one_rank(train, backend):
    run = train(8, backend, (4, 4))
    assert_same_run(run, train(8))
    # Each machine must hear of the other's gradient, and the total must come back.
    assert 2 <= crossed(run) <= {"exact": 0.6, "fsdp": 1.0}[backend] * ring_all_reduce(2, 8)


@pytest.mark.parametrize(
    ("machines", "micro_batches"), [long((4, 4), 24), long((4, 4), 7), long((3, 1, 2), 11), long((2, 1, 2, 2, 1), 16)]
)
def test_so_do_unequal_machines_and_micro_batches_that_are_not_aligned(train, machines, micro_batches):
    exact, sharded = (train(micro_batches, backend, machines) for backend in ("exact", "fsdp"))
    assert_same_run(exact, train(micro_batches))
    assert_same_run(sharded, train(micro_batches))
    layout, rounds = (len(machines), sum(machines)), -(-micro_batches // sum(machines))
    assert crossed(exact) <= 1.2 * ring_all_reduce(*layout)
    assert crossed(sharded) <= 1.2 * rounds * ring_fsdp(*layout)


@pytest.mark.parametrize(
    ("backend", "machines", "steps"),
    [("fsdp", (2, 1), 1), long("exact", (2, 1), 3), long("fsdp", (4, 4), 3), long("exact", (4, 4), 3)],
)
def test_on_gpus_each_hop_is_waited_for_and_all_ranks_make_the_same_calls(train, backend, machines, steps):
    count = sum(machines) + 1  # so that a second round has idle ranks, and an idle machine
    assert_same_run(train(count, backend, machines, "cuda", steps), train(count, device="cuda", steps=steps))
