"""Gradients laid end to end, a row for each subtree that a rank owns, and the exchange that finishes the tree."""

import itertools

import torch
from torch import Tensor, nn

from toolkit.runtime.distributed.tree import Node, fold
from toolkit.runtime.distributed.world import World

# For each parameter its gradient, or None where no micro-batch touched it.
Gradients = list[Tensor | None]
# Each gradient starts at a multiple of this many elements, as a tensor of its own would: kernels see no difference.
_ALIGNMENT = 32


class GradientRows:
    """For parameters of one dtype. `nodes` are each rank's subtrees. The total lands in each rank's first row."""

    def __init__(self, parameters: list[nn.Parameter], nodes: list[list[Node]], world: World) -> None:
        self._nodes, self._world = nodes, world
        starts = list(itertools.accumulate((_round_up(each.numel(), _ALIGNMENT) for each in parameters), initial=0))
        self._shard = _round_up(starts[-1] + 1, _ALIGNMENT * world.size) // world.size
        heights, width = [max(1, len(own)) for own in nodes], self._shard * world.size
        shared = world.shared_zeros((sum(heights), width), parameters[0].dtype)
        self._everyones = None if shared is None else shared.split(heights)
        self._rows = (
            self._everyones[world.rank]
            if self._everyones
            else parameters[0].detach().new_zeros(heights[world.rank], width)
        )
        strides = [torch.empty_like(parameter, device="meta").stride() for parameter in parameters]
        self._views = [
            [
                row.as_strided(parameter.shape, stride, row.storage_offset() + start)
                for parameter, stride, start in zip(parameters, strides, starts, strict=False)
            ]
            for row in self._rows
        ]
        self._touched = [[False] * len(parameters) for _ in nodes[world.rank]]

    def store(self, row: int, gradients: Gradients) -> Gradients:
        """Move `gradients` into a row. Returns them as they lie there."""
        pairs = list(zip(self._views[row], gradients, strict=True))
        if moved := [(view, gradient) for view, gradient in pairs if gradient is not None and gradient is not view]:
            torch._foreach_copy_([view for view, _ in moved], [gradient for _, gradient in moved])
        self._touched[row] = [gradient is not None for gradient in gradients]
        return [None if gradient is None else view for view, gradient in pairs]

    def finish(self, count: int) -> Gradients:
        for views, touched in zip(self._views, self._touched, strict=False):
            for view in itertools.compress(views, (not each for each in touched)):
                # Adding -0.0 changes no bit of any number, just as a skipped addition does. +0.0 would.
                view.fill_(complex(-0.0, -0.0) if view.is_complex() else -0.0)
        by_rank = self._world.gather("the gradient's sum", self._touched)
        if self._everyones:
            self._finish_in_shared_memory(self._everyones, count)
        else:
            self._finish_by_collectives(count)
        anywhere = map(any, zip(*itertools.chain.from_iterable(by_rank), strict=True))
        return [view if touched else None for view, touched in zip(self._views[0], anywhere, strict=True)]

    def _finish_in_shared_memory(self, everyones: tuple[Tensor, ...], count: int) -> None:
        """Each rank works on its own columns of all rows, so none needs a lock."""
        columns = [rows.narrow(1, self._world.rank * self._shard, self._shard) for rows in everyones]
        shards = {
            node: rows[row] for own, rows in zip(self._nodes, columns, strict=True) for row, node in enumerate(own)
        }
        total = fold((0, count), shards, shards.__getitem__, Tensor.add_)  # in rank 0's first row
        for rows in columns[1:]:
            rows[0].copy_(total)
        self._world.gather("the gradient's total", None)

    def _finish_by_collectives(self, count: int) -> None:
        size, own = self._world.size, len(self._touched)
        by_receiver = self._rows[:own].view(own, size, self._shard).transpose(0, 1).reshape(own * size, self._shard)
        received = self._rows.new_empty(sum(map(len, self._nodes)), self._shard)
        self._world.all_to_all(received, by_receiver, [len(nodes) for nodes in self._nodes], [own] * size)
        shards = dict(zip(itertools.chain.from_iterable(self._nodes), received, strict=True))
        self._world.all_gather(self._rows[0], fold((0, count), shards, shards.__getitem__, Tensor.add_))


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
