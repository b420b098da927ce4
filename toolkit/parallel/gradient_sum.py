"""Sum micro-batches' gradients in one fixed tree, so that the result has the same bits on any number of ranks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from toolkit.core.tensors import aligned, clones
from toolkit.parallel.buckets import Gradients, dense
from toolkit.parallel.exchange import BUCKET_BYTES, Exchange
from toolkit.parallel.stats import DeviceStats, Stats
from toolkit.parallel.tree import additions_after, share_of, subtrees
from toolkit.parallel.world import World
from toolkit.system.pytorch import may_share_memory


class GradientSum:
    """A rank sums the subtrees that it owns. Each rank then finishes the tree for one shard, and shares that."""

    def __init__(self, parameters: list[nn.Parameter], count: int, world: World, bucket_bytes: int = BUCKET_BYTES):
        self.parameters, self.count, self._world = parameters, count, world
        nodes = [subtrees((0, count), share_of(count, rank, world.size)) for rank in range(world.size)]
        self._leaves = [pair for node in nodes[world.rank] for pair in enumerate(additions_after(node), node[0])]
        self._exchange = Exchange(parameters, nodes, world, bucket_bytes) if world.size > 1 and parameters else None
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

    def finish(
        self,
        report: DeviceStats,
        prepare: Callable[[list[Tensor]], None],
        measure: Callable[[Gradients], Sequence[Tensor]],
    ) -> tuple[list[Stats], list[float]]:
        """Put the totals in `.grad`, where they last until the next `add_own`. `prepare` may edit them in place.

        Returns every rank's report, and the numbers that `measure` makes of the totals.
        """
        if self._exchange:
            totals, readings, measured = self._exchange.finish(report, prepare, measure)
        else:
            self._add(len(self._sums))
            totals = [each if each is None else aligned(each) for each in self._sums[0]]
            prepare([each for each in totals if each is not None])
            reading, measured = report.read(measure(totals))
            readings = self._world.gather("an update's metrics", reading)
        self._sums = []
        for parameter, total in zip(self.parameters, totals, strict=True):
            parameter.grad = total
        return readings, measured

    def _rows(self) -> list[list[Gradients]]:
        if not self._leaves:
            return []
        finished = len(self._sums) - self._leaves[-1][1]
        return [[each] for each in self._sums[:finished]] + [self._sums[finished:]]

    def _add(self, additions: int) -> None:
        total = fresh = [dense(each.grad) for each in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        for _ in range(additions):
            total = add_to(self._sums.pop(), total)
        kept = {place: each for place, each in enumerate(total) if each is not None and each is fresh[place]}
        for place, gradient in zip(kept, in_own_memory(list(kept.values())), strict=True):
            total[place] = gradient
        self._sums.append(total)


def in_own_memory(gradients: list[Tensor]) -> list[Tensor]:
    """For those that must outlive their pass.

    A CUDA graph, such as torch.compile's reduce-overhead makes, writes each pass's gradients to the same memory.
    """
    lent = [place for place, each in enumerate(gradients) if each.is_cuda or _is_shared(each)]
    copies = dict(zip(lent, clones([gradients[place] for place in lent]), strict=True)) if lent else {}
    return [copies.get(place, each) for place, each in enumerate(gradients)]


def add_to(left: Gradients, right: Gradients) -> Gradients:
    """In place, where `left` has a gradient."""
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    if pairs:
        torch._foreach_add_([a for a, _ in pairs], [b for _, b in pairs])
    return [b if a is None else a for a, b in zip(left, right, strict=True)]


def _is_shared(gradient: Tensor) -> bool:
    """Autograd may give two parameters views of one tensor, and a function may keep the memory that it returns."""
    return not gradient.is_sparse and may_share_memory(gradient)
