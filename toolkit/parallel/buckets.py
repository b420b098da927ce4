"""Gradients laid end to end for their exchange, with a row for each subtree that a rank owns."""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from toolkit.core.tensors import round_up

# For each parameter its gradient, or None where no micro-batch touched it.
Gradients = list[Tensor | None]
# Makes a rank's rows, given their width and dtype.
Allocate = Callable[[int, torch.dtype], Tensor]
# Each gradient starts at a multiple of this many elements, as a tensor of its own would: kernels see no difference.
_ALIGNMENT = 32
_LARGE = 2**14


class Bucket:
    """For the parameters at `places`, which have one dtype. The total lands in the first row."""

    def __init__(self, parameters: list[nn.Parameter], places: list[int], ranks: int, allocate: Allocate) -> None:
        self.places, members = places, [parameters[place] for place in places]
        starts = list(itertools.accumulate((round_up(each.numel(), _ALIGNMENT) for each in members), initial=0))
        self.rows = allocate(round_up(starts[-1] + 1, _ALIGNMENT * ranks), members[0].dtype)
        strides = [torch.empty_like(each, device="meta").stride() for each in members]
        self._views = [
            [
                row.as_strided(member.shape, stride, row.storage_offset() + start)
                for member, stride, start in zip(members, strides, starts, strict=False)
            ]
            for row in self.rows
        ]
        self.totals = self._views[0]

    def pack(self, row: int, terms: list[Gradients]) -> None:
        """Add up `terms` from the right, and leave them as they are. Each has an entry for each of `places`."""
        by_place = [[each for each in reversed(column) if each is not None] for column in zip(*terms, strict=True)]
        if not all(by_place):
            # Adding -0.0 changes no bit of any number, just as a skipped addition does. +0.0 would.
            self.rows[row].fill_(complex(-0.0, -0.0) if self.rows.is_complex() else -0.0)
        views = self._views[row]
        if self.rows.is_cpu:  # a kernel costs little here, and a pass over memory costs much
            for view, own in zip(views, by_place, strict=True):
                if len(own) > 1 and view.numel() >= _LARGE:
                    own[:2] = [torch.add(own[0], own[1], out=view)]
        for depth in range(max(map(len, by_place))):
            pairs = [(view, own[depth]) for view, own in zip(views, by_place, strict=True) if len(own) > depth]
            if pairs := [pair for pair in pairs if pair[0] is not pair[1]]:
                targets, sources = zip(*pairs, strict=True)
                (torch._foreach_add_ if depth else torch._foreach_copy_)(targets, sources)


def group(parameters: list[nn.Parameter], order: Iterable[int], least_bytes: int) -> list[list[int]]:
    """Each bucket's places. The buckets fill up one after another if gradients come in `order`."""
    full: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for place in order:
        parameter = parameters[place]
        places, size = filling.pop(parameter.dtype, ([], 0))
        places.append(place)
        if (size := size + parameter.nbytes) >= least_bytes:
            full.append(places)
        else:
            filling[parameter.dtype] = places, size
    return full + [places for places, _ in filling.values()]


def dense(gradient: Tensor | None) -> Tensor | None:
    return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient
