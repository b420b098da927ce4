"""Sum micro-batches' gradients in one fixed tree, so that the result has the same bits on any number of ranks."""

from collections.abc import Callable

import torch
from torch import nn

from toolkit.runtime.distributed.gradient_rows import GradientRows, Gradients
from toolkit.runtime.distributed.tree import Node, fold, share_of, subtrees
from toolkit.runtime.distributed.world import World
from toolkit.runtime.tensors import aligned


class GradientSum:
    """A rank sums the subtrees that it owns. Each rank then finishes the tree for one shard, and shares that."""

    def __init__(self, parameters: list[nn.Parameter], count: int, world: World) -> None:
        self.parameters, self.count = parameters, count
        nodes = [subtrees((0, count), share_of(count, rank, world.size)) for rank in range(world.size)]
        self._own_nodes = nodes[world.rank]
        by_dtype: dict[torch.dtype, list[int]] = {}
        for place, parameter in enumerate(parameters if world.size > 1 else []):  # one rank has nothing to exchange
            by_dtype.setdefault(parameter.dtype, []).append(place)
        self._rows = [
            (places, GradientRows([parameters[each] for each in places], nodes, world)) for places in by_dtype.values()
        ]
        self._alone: Gradients = []

    def add_own(self, backward: Callable[[int], None]) -> None:
        """Sum this rank's micro-batches. `backward(index)` must put one's gradients in `.grad`, which is None."""
        for row, node in enumerate(self._own_nodes):

            def gradients_of(leaf: Node, row: int = row, first: int = node[0]) -> Gradients:
                backward(leaf[0])
                gradients = self._take_gradients()
                # The rest of the subtree is added to its first leaf, so that goes straight into the row.
                return self._store(row, gradients) if leaf[0] == first else gradients

            self._alone = self._store(row, fold(node, (), gradients_of, _add))

    def total(self) -> Gradients:
        """Finish the tree with the other ranks. The sums last until the next `add_own`."""
        sums, self._alone = self._alone or [None] * len(self.parameters), []
        if not self._rows:
            return [each if each is None else aligned(each) for each in sums]
        for places, rows in self._rows:
            for place, gradient in zip(places, rows.finish(self.count), strict=True):
                sums[place] = gradient
        return sums

    def _store(self, row: int, gradients: Gradients) -> Gradients:
        for places, rows in self._rows:
            for place, stored in zip(places, rows.store(row, [gradients[each] for each in places]), strict=True):
                gradients[place] = stored
        return gradients

    def _take_gradients(self) -> Gradients:
        gradients: Gradients = []
        storages = set()
        for parameter in self.parameters:
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None:
                gradient = gradient.to_dense() if gradient.is_sparse else gradient
                # Autograd may give two parameters views of one tensor, to which we would then add twice.
                storage = gradient.untyped_storage().data_ptr()
                gradient = gradient.clone() if storage in storages else gradient
                storages.add(storage)
            gradients.append(gradient)
        return gradients


def _add(left: Gradients, right: Gradients) -> Gradients:
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    if pairs:
        torch._foreach_add_([a for a, _ in pairs], [b for _, b in pairs])
    return [b if a is None else a for a, b in zip(left, right, strict=True)]
