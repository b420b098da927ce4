"""Running sums, histograms and medians."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .sums import wide


def cumsum(values: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """torch never refuses whole numbers."""
    return running(Tensor.add_, values, dim, dtype=dtype)


def running(
    join: Callable[[Tensor, Tensor], Tensor], values: Tensor, dim: int, *, dtype: torch.dtype | None = None
) -> Tensor:
    """Each round doubles the number of terms in every result. `join` works in place."""
    dtype = dtype or values.dtype
    sums = values.new_empty(values.shape or (1,), dtype=wide(dtype)).copy_(values.to(dtype))
    count, reach = sums.shape[dim], 1
    while reach < count:
        join(sums.narrow(dim, reach, count - reach), sums.narrow(dim, 0, count - reach).clone())
        reach *= 2
    return sums.to(dtype).view(values.shape)


def histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if bins < 1 or not -math.inf < min <= max < math.inf:
        raise RuntimeError(f"histc needs one bin or more and a finite range, but got {bins} for [{min}, {max}]")
    numbers = values.flatten().to(wide(values.dtype) if values.is_floating_point() else torch.float64)
    low, high = numbers.new_full((), min), numbers.new_full((), max)
    if min == max and len(numbers):
        low, high = numbers.aminmax()
    is_a_point = (low == high).to(low.dtype)
    low, high = low - is_a_point, high + is_a_point
    places = ((numbers - low) * bins / (high - low)).long().clamp(max=bins - 1)
    ordered = places.where((numbers >= low) & (numbers <= high), bins).sort().values
    return torch.searchsorted(ordered, torch.arange(bins + 1, device=values.device)).diff().to(values.dtype)


def bincount(places: Tensor, weights: Tensor, minlength: int = 0) -> Tensor:
    """torch refuses only weights, so counting without them checks the places and finds the length."""
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    sums = torch.zeros_like(places.bincount(minlength=minlength), dtype=dtype)
    return sums.index_add_(0, places.long(), weights.to(dtype))


def median(values: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """NaNs sort last, and the first of them is the median of any row that has one."""
    numbers, count = _count_numbers(values, dim), torch.atleast_1d(values).shape[dim]
    return ranked(values, numbers.where(numbers < count, (count - 1) // 2), dim, keepdim)


def nanmedian(values: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return ranked(values, (_count_numbers(values, dim) - 1).clamp(min=0) // 2, dim, keepdim)


def _count_numbers(values: Tensor, dim: int) -> Tensor:
    return (~values.isnan()).sum(dim, keepdim=True)


def ranked(values: Tensor, ranks: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Of equal values, the earlier has the lower rank."""
    found, indices = (each.gather(dim, ranks) for each in values.sort(dim=dim, stable=True))
    return (found, indices) if keepdim else (found.squeeze(dim), indices.squeeze(dim))
