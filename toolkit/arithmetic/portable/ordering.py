"""Largest, smallest and sorted. Of equal values, the earlier always comes first."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.arithmetic.kernels import statistics
from toolkit.arithmetic.portable.elementary import without_negative_zeros
from toolkit.arithmetic.portable.table import Takes, kernel, natively

for _name in ("amax", "amin", "aminmax", "max", "min"):
    kernel(_name, Takes.ANYTHING)(without_negative_zeros(getattr(torch, _name)))
# For a choice among all values, torch's gradient has -0 on a GPU where it has 0 on a CPU.
kernel("max.default", Takes.GRAPH)(lambda values: values.amax())
kernel("min.default", Takes.GRAPH)(lambda values: values.amin())


@kernel("sort", Takes.ANYTHING)
def sort(values: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    return NotImplemented if stable else tuple(values.sort(stable=True, dim=dim, descending=descending))


@kernel("topk", Takes.ANYTHING)
@natively
def top(values: Tensor, count: int, axis: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    if values.dim() and 0 < count < values.shape[axis]:
        # Sorting everything is slow, and needed only if there is a tie.
        found, places = values.topk(count + 1, axis, largest)
        earlier, later = found.narrow(axis, 0, count), found.narrow(axis, 1, count)
        if (earlier > later if largest else earlier < later).all():
            return earlier.contiguous(), places.narrow(axis, 0, count).contiguous()
    ordered = values.sort(stable=True, dim=axis, descending=largest)
    return tuple(each.narrow(axis, 0, count).contiguous() if each.dim() else each for each in ordered)


@kernel("kthvalue", Takes.ANYTHING)
def kth_smallest(values: Tensor, rank: int, axis: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    shape = values.narrow(axis, 0, 1).shape if values.dim() else ()
    return statistics.ranked(values, values.new_full(shape, rank - 1, dtype=torch.int64), axis, keepdim)


def _along_an_axis(median: Any, values: Tensor, *axis_and_keepdim: Any) -> Any:
    return median(values, *axis_and_keepdim) if values.numel() else NotImplemented


def _of_all(median: Any, values: Tensor) -> Any:
    """Equal values share the gradient, as in torch."""
    if not values.numel():
        return NotImplemented
    found = median(values.detach().flatten(), 0)[0]
    return values[(values == found) | (values.isnan() & found.isnan())].amax()


for _name in ("median", "nanmedian"):
    kernel(_name, Takes.ANYTHING)(partial(_along_an_axis, getattr(statistics, _name)))
    kernel(f"{_name}.default", Takes.GRAPH)(partial(_of_all, getattr(statistics, _name)))


@kernel("mode", Takes.ANYTHING)
def most_frequent(values: Tensor, axis: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest of them, at its last place."""
    ordered = values.movedim(axis, -1).sort().values.contiguous()
    ends = torch.searchsorted(ordered, ordered, right=True)
    ranks = ends.gather(-1, (ends - torch.searchsorted(ordered, ordered)).argmax(-1, keepdim=True)) - 1
    return statistics.ranked(values, ranks.movedim(-1, axis), axis, keepdim)
