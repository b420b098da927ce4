"""Sum micro-batches' gradients in one fixed tree, so that the result has the same bits on any number of ranks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from toolkit.runtime.tree import Node, fold, share_of, subtrees
from toolkit.runtime.world import World

# For each parameter its gradient, or None where no micro-batch touched it.
Gradients = list[Tensor | None]
# Each gradient starts at a multiple of this many elements, as a tensor of its own would: kernels see no difference.
_ALIGNMENT = 32


class GradientSum:
    """A rank sums the subtrees that it owns. Each rank then finishes the tree for one shard, and shares that."""

    def __init__(self, parameters: list[nn.Parameter], count: int, world: World) -> None:
        self.parameters, self.count, self._world = parameters, count, world
        self._nodes = [subtrees((0, count), share_of(count, rank, world.size)) for rank in range(world.size)]
        by_dtype: dict[torch.dtype, list[int]] = {}
        for place, parameter in enumerate(parameters):
            by_dtype.setdefault(parameter.dtype, []).append(place)
        self._flats = [
            (places, _Flat([parameters[p] for p in places], self._nodes, world)) for places in by_dtype.values()
        ]

    def add_own(self, backward: Callable[[int], None]) -> None:
        """Sum this rank's micro-batches. `backward(index)` must leave one's gradients in `.grad`."""

        def gradients_of(leaf: Node) -> Gradients:
            backward(leaf[0])
            return self._take_gradients()

        self._take_gradients()
        for row, node in enumerate(self._nodes[self._world.rank]):
            gradients = fold(node, (), gradients_of, _add)
            for places, flat in self._flats:
                flat.store(row, [gradients[place] for place in places])
            del gradients

    def total(self) -> Gradients:
        """Finish the tree with the other ranks. The sums last until the next `add_own`."""
        sums: Gradients = [None] * len(self.parameters)
        for places, flat in self._flats:
            for place, gradient in zip(places, flat.finish(self.count), strict=True):
                sums[place] = gradient
        return sums

    def _take_gradients(self) -> Gradients:
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return [each.to_dense() if each is not None and each.is_sparse else each for each in gradients]


def _add(left: Gradients, right: Gradients) -> Gradients:
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    if pairs:
        torch._foreach_add_([a for a, _ in pairs], [b for _, b in pairs])
    return [b if a is None else a for a, b in zip(left, right, strict=True)]


class _Flat:
    """One dtype's gradients, laid end to end: a row for each subtree that this rank owns.

    A row begins with a flag for each parameter. Flags are summed with the rest, and tell who was touched.
    """

    def __init__(self, parameters: list[nn.Parameter], nodes: list[list[Node]], world: World) -> None:
        self._nodes, self._world = nodes, world
        starts = [_round_up(len(parameters), _ALIGNMENT)]
        for parameter in parameters:
            starts.append(starts[-1] + _round_up(parameter.numel(), _ALIGNMENT))
        self._shard = _round_up(starts[-1], world.size) // world.size
        # An idle rank needs a row too: the total lands in the first.
        self._rows = parameters[0].detach().new_zeros(max(1, len(nodes[world.rank])), self._shard * world.size)
        self._received = self._rows.new_empty(sum(map(len, nodes)) if world.size > 1 else 0, self._shard)
        strides = [torch.empty_like(parameter, device="meta").stride() for parameter in parameters]
        self._views = [
            [
                row.as_strided(parameter.shape, stride, row.storage_offset() + start)
                for parameter, stride, start in zip(parameters, strides, starts, strict=False)
            ]
            for row in self._rows
        ]
        self._touched = [False] * len(parameters)

    def store(self, row: int, gradients: Gradients) -> None:
        pairs = list(zip(self._views[row], gradients, strict=True))
        if present := [(view, gradient) for view, gradient in pairs if gradient is not None]:
            torch._foreach_copy_([view for view, _ in present], [gradient for _, gradient in present])
        self._touched = [gradient is not None for gradient in gradients]
        if self._world.size > 1:
            self._rows[row, : len(gradients)] = torch.tensor(self._touched)
            for view, gradient in pairs:
                if gradient is None:
                    # Adding -0.0 changes no bit of any number, just as a skipped addition does. +0.0 would.
                    view.fill_(complex(-0.0, -0.0) if view.is_complex() else -0.0)

    def finish(self, count: int) -> Gradients:
        if self._world.size > 1:
            self._exchange(count)
            self._touched = self._rows[0, : len(self._touched)].ne(0).tolist()
        return [view if touched else None for view, touched in zip(self._views[0], self._touched, strict=True)]

    def _exchange(self, count: int) -> None:
        size, own = self._world.size, len(self._nodes[self._world.rank])
        by_receiver = self._rows[:own].view(own, size, self._shard).transpose(0, 1).reshape(own * size, self._shard)
        self._world.all_to_all(self._received, by_receiver, [len(nodes) for nodes in self._nodes], [own] * size)
        shards = dict(zip((node for nodes in self._nodes for node in nodes), self._received, strict=True))
        self._world.all_gather(self._rows[0], fold((0, count), shards, shards.__getitem__, Tensor.add_))


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
