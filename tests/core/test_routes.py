"""The plan and the routes, over all kinds of layouts. The ranks take turns in one process."""

from itertools import pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.parallel.fsdp.rounds import RunningSum
from toolkit.parallel.routes import Routes, complete
from toolkit.parallel.tree_sum import Plan, children, fold, subtrees
from toolkit.parallel.world import share_of

WIDTH = 4
quickly = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def in_blocks(sizes):
    return [list(range(sum(sizes[:number]), sum(sizes[: number + 1]))) for number in range(len(sizes))]


def by_label(labels):
    return [[rank for rank, own in enumerate(labels) if own == label] for label in dict.fromkeys(labels)]


# As torchrun and srun number the ranks, and in any other order.
blocks = st.lists(st.integers(1, 5), min_size=1, max_size=5).map(in_blocks)
layouts = blocks | st.lists(st.integers(0, 3), min_size=1, max_size=9).map(by_label)


class Rank:
    """A world whose collectives end only if all ranks have started the same one, with lengths that match."""

    device = torch.device("cpu")

    def __init__(self, rank, machines, everyone):
        self.rank, self.machines, self.size, self._everyone = rank, machines, sum(map(len, machines)), everyone
        self._calls, self.crossed = [], 0

    def start_all_to_all(self, received, sent, expected, lengths):
        neighbours = next(ranks for ranks in self.machines if self.rank in ranks)
        self.crossed += sum(length for rank, length in enumerate(lengths) if rank not in neighbours)
        return self._start("all-to-all", received, sent.split(lengths), expected)

    def start_all_gather(self, whole, shard):
        return self._start("all-gather", whole, [shard] * self.size, [len(shard)] * self.size)

    def _start(self, kind, received, messages, expected):
        number = len(self._calls)
        self._calls.append((kind, [each.clone() for each in messages]))
        received.fill_(255)

        def wait():
            calls = [each._calls[number] for each in self._everyone]
            assert [(other, len(sent[self.rank])) for other, sent in calls] == [(kind, each) for each in expected]
            torch.cat([sent[self.rank] for _, sent in calls], out=received)

        return wait


def ranks_on(machines):
    everyone = []
    everyone += [Rank(rank, machines, everyone) for rank in range(sum(map(len, machines)))]
    return everyone


def leaves_for(count, ranks):
    """Of such different sizes that other brackets give other bits."""
    normal = torch.randn(2, count, len(ranks) * WIDTH, generator=torch.Generator().manual_seed(count))
    return normal[0] * (3 * normal[1]).exp()


def sum_of(node, leaves):
    return fold(node, (), lambda leaf: leaves[leaf[0]], torch.add)


def rows_of(nodes, leaves):
    return torch.stack([sum_of(node, leaves) for node in nodes]) if nodes else leaves[:0]


def exchange(count, ranks):
    """As `exact` does it. Returns the plan."""
    leaves = leaves_for(count, ranks)
    plan = Plan(count, [share_of(count, each.rank, each.size) for each in ranks], ranks[0].machines)
    wholes = torch.zeros(len(ranks), leaves.shape[1])

    def travel(world):
        routes, note = Routes(world), torch.full((8,), world.rank, dtype=torch.uint8)
        sums, notes = yield from routes.scatter(plan, rows_of(plan.of_rank[world.rank], leaves), note)
        assert [each.tolist() for each in notes] == [[rank] * 8 for rank in range(world.size)]
        yield from routes.gather(wholes[world.rank], plan.add_up(plan.root, sums))

    complete(list(map(travel, ranks)))
    assert torch.equal(wholes, sum_of(plan.root, leaves).expand_as(wholes))
    return plan


@quickly
@given(count=st.integers(1, 70), machines=layouts)
def test_any_layout_gets_the_bits_of_one_process(count, machines):
    exchange(count, ranks_on(machines))


@quickly
@given(count=st.integers(1, 40), machines=layouts)
def test_so_does_a_sharded_sum_that_arrives_in_rounds(count, machines):
    ranks = ranks_on(machines)
    leaves, totals = leaves_for(count, ranks), [RunningSum(count) for _ in ranks]

    def travel(world):
        for first in range(0, count, world.size):
            plan = Plan(
                count, [range(count)[index : index + 1] for index in range(first, first + world.size)], machines
            )
            sums, _ = yield from Routes(world).scatter(plan, rows_of(plan.of_rank[world.rank], leaves))
            totals[world.rank].add(sums)

    complete(list(map(travel, ranks)))
    assert torch.equal(torch.cat([each.result() for each in totals]), sum_of((0, count), leaves))


@quickly
@given(count=st.integers(1, 3000), machines=layouts)
def test_a_machine_leaves_no_addition_of_its_own_to_the_network(count, machines):
    size = sum(map(len, machines))
    shares = [share_of(count, rank, size) for rank in range(size)]
    for ranks, nodes in zip(machines, Plan(count, shares, machines).of_machine, strict=True):
        assert [leaf for node in nodes for leaf in range(*node)] == [leaf for rank in ranks for leaf in shares[rank]]
        assert all(subtrees((0, count), range(*node)) == [node] for node in nodes)
        for left, right in pairwise(nodes):
            parent = left[0], right[1]
            assert children(parent) != (left, right) or subtrees((0, count), range(*parent)) != [parent]


@quickly
@given(count=st.integers(1, 70), machines=blocks)
def test_each_of_a_machines_sums_crosses_once_and_the_total_comes_back_once(count, machines):
    ranks = ranks_on(machines)
    plan = exchange(count, ranks)
    is_relayed = len(machines) <= 4 and len(machines) < len(ranks)  # otherwise the backend's own ring gathers
    for own, nodes in zip(machines, plan.of_machine, strict=True):
        others = len(ranks) - len(own)
        shards = len(nodes) * others + is_relayed * len(own) * (len(machines) - 1)
        assert sum(ranks[rank].crossed for rank in own) == 4 * WIDTH * shards + 8 * len(own) * others
