"""Sum micro-batches' gradients in one fixed tree, so that the result has the same bits on any number of ranks.

Floating-point addition is not associative, so a sum's bits depend on its brackets. Here they depend on the number of
micro-batches alone: a range is cut in half, and each half again. Seven are always summed as

    (0 + (1 + 2)) + ((3 + 4) + (5 + 6))

The ranks only decide who makes which addition. Of two ranks, the first runs micro-batches 0 to 3 and the second 4 to 6.

1. Each rank sums the largest subtrees that lie within its share: here (0 + (1 + 2)) and 3, and 4 and (5 + 6).
2. If there are several machines, each does the same with its ranks' sums, so that fewer of them cross the network.
3. Each rank gets one shard of the elements of all those sums, and makes the remaining additions for it.
4. All ranks gather the finished shards.

buckets.py, transports.py and routes.py move the bytes for steps 2 to 4. Nothing is ever left to an all-reduce.
"""

from collections.abc import Callable, Container
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from torch import Tensor, nn

from toolkit.core.tensors import aligned, clones
from toolkit.parallel.buckets import BUCKET_BYTES, Exchange, Gradients, Measure, Prepare, dense
from toolkit.parallel.stats import DeviceStats, Stats
from toolkit.parallel.transports import make_transport
from toolkit.parallel.world import World, share_of
from toolkit.system.pytorch import add_each, may_replay_cuda_graphs, may_share_memory

T = TypeVar("T")
# The leaves from the first index up to, and not including, the second.
Node = tuple[int, int]


def children(node: Node) -> tuple[Node, Node]:
    """This alone fixes the brackets."""
    middle = (node[0] + node[1]) // 2
    return (node[0], middle), (middle, node[1])


def subtrees(node: Node, leaves: range) -> list[Node]:
    """The largest nodes at or below `node` that lie wholly inside `leaves`, from left to right."""
    first, end = node
    if not leaves or end <= leaves.start or leaves.stop <= first:
        return []
    if leaves.start <= first and end <= leaves.stop:
        return [node]
    return [found for child in children(node) for found in subtrees(child, leaves)]


def joined(node: Node, parts: list[Node]) -> list[Node]:
    """The largest nodes at or below `node` that can be summed from `parts`, from left to right."""
    inside = [(first, end) for first, end in parts if node[0] <= first and end <= node[1]]
    if sum(end - first for first, end in inside) == node[1] - node[0]:
        return [node]
    return [found for child in children(node) for found in joined(child, inside)] if inside else []


def fold(node: Node, known: Container[Node], value_of: Callable[[Node], T], add: Callable[[T, T], T]) -> T:
    """Sum the tree below `node`, left to right, descending until a leaf or a node in `known`."""
    if node in known or node[1] - node[0] == 1:
        return value_of(node)
    left, right = children(node)
    return add(fold(left, known, value_of, add), fold(right, known, value_of, add))


def additions_after(node: Node) -> list[int]:
    """For each leaf below `node`, from left to right, how many of `fold`'s additions can be made once it is there."""
    if node[1] - node[0] == 1:
        return [0]
    left, right = map(additions_after, children(node))
    return [*left, *right[:-1], right[-1] + 1]


class Plan:
    """Which subtrees' sums each rank and each machine has, if the ranks run these `shares` of `count` micro-batches."""

    def __init__(self, count: int, shares: list[range], machines: list[list[int]]) -> None:
        self.root = (0, count)
        self.of_rank = [subtrees(self.root, share) for share in shares]
        self.of_machine = [
            joined(self.root, [node for rank in ranks for node in self.of_rank[rank]]) for ranks in machines
        ]
        # Step 2 costs an exchange of its own, so it is made only if it saves the network something.
        self.adds_within_machines = len(machines) > 1 and sum(map(len, self.of_machine)) < sum(map(len, self.of_rank))

    @staticmethod
    def add_up(node: Node, sums: dict[Node, Tensor]) -> Tensor:
        """The sum of `node`, from the `sums` of subtrees that cover it. It lands in the leftmost of them."""
        return fold(node, sums, sums.__getitem__, Tensor.add_)


class TreeSum:
    """One rank's part in summing the gradients of `count` micro-batches. It serves for update after update."""

    def __init__(self, parameters: list[nn.Parameter], count: int, world: World, bucket_bytes: int = BUCKET_BYTES):
        self.parameters, self._world = parameters, world
        plan = Plan(count, [share_of(count, rank, world.size) for rank in range(world.size)], world.machines)
        # This rank's micro-batches, each with the number of additions that it makes possible.
        self._leaves = [pair for node in plan.of_rank[world.rank] for pair in enumerate(additions_after(node), node[0])]
        self._exchange = None
        if world.size > 1 and parameters:
            self._exchange = Exchange(parameters, world, partial(make_transport, world, plan), bucket_bytes)
        # The sums of the subtrees that are complete, and whose right siblings are not.
        self._sums: list[Gradients] = []

    def add_own(self, backward: Callable[[int], None]) -> None:
        """Sum this rank's micro-batches. `backward(index)` must put one's gradients in `.grad`, which is None."""
        self._sums = []
        for index, additions in self._leaves[:-1]:
            backward(index)
            self._add(additions)
        with self._exchange.last_pass(self._rows()) if self._exchange else nullcontext():
            for index, _ in self._leaves[-1:]:
                backward(index)

    def finish(self, stats: DeviceStats, prepare: Prepare, measure: Measure) -> tuple[list[Stats], list[float]]:
        """Put the totals in `.grad`, where they last until the next `add_own`. `prepare` may edit them in place.

        Returns every rank's stats, and the numbers that `measure` makes of the totals.
        """
        if self._exchange:
            totals, by_rank, measured = self._exchange.finish(stats, prepare, measure)
        else:
            self._add(len(self._sums))
            totals = [each if each is None else aligned(each) for each in self._sums[0]]
            prepare([each for each in totals if each is not None])
            own, measured = stats.read(measure(totals))
            by_rank = self._world.gather("an update's metrics", own)
        self._sums = []
        for parameter, total in zip(self.parameters, totals, strict=True):
            parameter.grad = total
        return by_rank, measured

    def _rows(self) -> list[list[Gradients]]:
        """Before the last micro-batch: for each of this rank's subtrees, the terms that it has of that sum."""
        if not self._leaves:
            return []
        finished = len(self._sums) - self._leaves[-1][1]
        return [[each] for each in self._sums[:finished]] + [self._sums[finished:]]

    def _add(self, additions: int) -> None:
        """Take a micro-batch's gradients out of `.grad`, and join them with the `additions` subtrees to their left."""
        total = fresh = [dense(each.grad) for each in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        for _ in range(additions):
            total = _add_to(self._sums.pop(), total)
        kept = {place: each for place, each in enumerate(total) if each is not None and each is fresh[place]}
        for place, gradient in zip(kept, in_own_memory(list(kept.values())), strict=True):
            total[place] = gradient
        self._sums.append(total)


def in_own_memory(gradients: list[Tensor]) -> list[Tensor]:
    """For those that must outlive their pass.

    A CUDA graph, such as torch.compile's reduce-overhead makes, writes each pass's gradients to the same memory.
    """
    has_graphs = may_replay_cuda_graphs()
    lent = [place for place, each in enumerate(gradients) if (has_graphs and not each.is_cpu) or _is_shared(each)]
    copies = dict(zip(lent, clones([gradients[place] for place in lent]), strict=True)) if lent else {}
    return [copies.get(place, each) for place, each in enumerate(gradients)]


def _add_to(left: Gradients, right: Gradients) -> Gradients:
    """In place, where `left` has a gradient."""
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    if pairs:
        add_each([a for a, _ in pairs], [b for _, b in pairs])
    return [b if a is None else a for a, b in zip(left, right, strict=True)]


def _is_shared(gradient: Tensor) -> bool:
    """Autograd may give two parameters views of one tensor, and a function may keep the memory that it returns."""
    return not gradient.is_sparse and may_share_memory(gradient)
