"""Sums and other reductions along axes.

A large tensor is folded in half, again and again, which fixes the order. What is left is rounded to a grid on which
its sum fits a float64 exactly, so that the order does not matter.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.arithmetic.kernels import statistics
from toolkit.arithmetic.portable.grids import folded, on_fine_grid
from toolkit.arithmetic.portable.table import Takes, kernel, natively

Axes = Sequence[int] | int | None

# Below this many numbers, and above this many terms, the grid takes fewer calls. Changing either changes results.
_SMALL_TENSOR, _FEW_TERMS = 2**15, 4


@kernel("sum", Takes.HALVES)
@natively
def total(values: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: None = None) -> Tensor:
    axes = _listed(values, axes)
    if not values.numel():
        return values.sum(axes, keepdim)
    result = values
    for axis in axes:
        while result.shape[axis] > 1:
            terms = math.prod([result.shape[each] for each in axes])
            if result.dtype == torch.float32 and result.numel() <= _SMALL_TENSOR and terms > _FEW_TERMS:
                return on_fine_grid(result, axes, 53 - (terms - 1).bit_length()).sum(axes, keepdim).float()
            result = folded(torch.add, result, axis)
    return _finished(result.clone() if result is values else result, axes, keepdim)


def _finished(result: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return result if keepdim else result.squeeze(axes)


def _listed(values: Tensor, axes: Axes) -> list[int]:
    """In order, and counted from the first. None, or an empty list, stands for all."""
    axes, count = [axes] if isinstance(axes, int) else axes, values.dim()
    if not axes or not count:
        return list(range(count))
    listed = sorted({axis % count for axis in axes if -count <= axis < count})
    if len(listed) < len(axes):
        raise IndexError(f"Dimension out of range, or repeated: {list(axes)} for a tensor of {count} dimensions")
    return listed


def _count(values: Tensor, axes: Axes) -> int:
    return math.prod(map(values.shape.__getitem__, _listed(values, axes)))


@kernel("mean", Takes.HALVES)
def mean(values: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: None = None) -> Tensor:
    return total(values, axes, keepdim).div_(_count(values, axes))


@kernel("nansum", Takes.HALVES)
def total_of_numbers(values: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: None = None) -> Tensor:
    return total(values.masked_fill(values.isnan(), 0), axes, keepdim)


@kernel("prod", Takes.HALVES)
def product(values: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: None = None) -> Any:
    if not values.numel():
        return NotImplemented
    result, axes = values.clone(), _listed(values, axes)
    for axis in axes:
        while result.shape[axis] > 1:
            result = folded(torch.mul, result, axis)
    return _finished(result, axes, keepdim)


@kernel("trace")
def trace(matrix: Tensor) -> Tensor:
    return total(matrix.diagonal())


kernel("cumsum", Takes.HALVES)(statistics.cumsum)
kernel("cumprod", Takes.HALVES)(partial(statistics.running, Tensor.mul_))


@kernel("var_mean")
def variance_and_mean(
    values: Tensor, axes: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    centre = mean(values, axes, keepdim=True)
    apart, freedom = values - centre, _count(values, axes) - (1 if correction is None else correction)
    variance = total(apart.mul_(apart), axes, keepdim).div_(max(freedom, 0))
    return variance, centre.reshape(variance.shape)


@kernel("std_mean")
def deviation_and_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, centre = variance_and_mean(*args, **kwargs)
    return variance.sqrt(), centre


kernel("var", Takes.HALVES)(lambda *args, **kwargs: variance_and_mean(*args, **kwargs)[0])
kernel("std", Takes.HALVES)(lambda *args, **kwargs: deviation_and_mean(*args, **kwargs)[0])


@kernel("linalg_vector_norm norm", Takes.HALVES)
def norm(
    values: Tensor, order: float | None = 2, axes: Axes = None, keepdim: bool = False, *, dtype: None = None
) -> Tensor:
    if order is None or order == 2:
        return total(values * values, axes, keepdim).sqrt()
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(values.abs(), _listed(values, axes), keepdim)
    if order == 0:
        return total((values != 0).to(values.dtype), axes, keepdim)
    return total(values.abs().pow(order), axes, keepdim).pow(1 / order)


@kernel("logsumexp", Takes.NUMBERS)
def log_of_summed_exps(values: Tensor, axes: Axes, keepdim: bool = False) -> Tensor:
    axes = _listed(values, axes)
    top = values.amax(axes, keepdim=True).nan_to_num_(0, 0, 0) if values.numel() else total(values, axes, True)
    return _finished(total((values - top).exp(), axes, keepdim=True).log().add_(top), axes, keepdim)


@kernel("logcumsumexp")
def running_log_of_summed_exps(values: Tensor, axis: int) -> Tensor:
    return statistics.running(lambda later, earlier: later.copy_(later.logaddexp(earlier)), values, axis)
