"""Sums into the places that an index names. The terms become whole numbers, which add up alike in any order."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit.arithmetic.kernels import indexing, statistics
from toolkit.arithmetic.portable.elementary import without_negative_zeros
from toolkit.arithmetic.portable.table import Takes, kernel, natively, refuse

aten = torch.ops.aten


@natively
def scattered(add: Callable[[Tensor, Tensor], Tensor], like: Tensor, terms: Tensor, count: int) -> Tensor:
    """`add(zeros, terms)` adds whole numbers into zeros of the shape of `like`, at most `count` to any one place."""

    def add_whole(numbers: Tensor) -> Tensor:
        return add(like.new_zeros(like.shape, dtype=torch.int64), numbers.long())

    top = terms.abs().max().item() if terms.numel() else 0.0
    if not math.isfinite(top):
        result = scattered(add, like, terms.nan_to_num(0, 0, 0), count)
        for found, value in ((terms.isposinf(), math.inf), (terms.isneginf(), -math.inf), (terms.isnan(), math.nan)):
            result = torch.where(add_whole(found) > 0, result + value, result)
        return result
    # 1,000 keeps the factor within a float64.
    factor = 2.0 ** min(62 - count.bit_length() - math.frexp(top)[1], 1000)
    fine = terms.double() * factor
    whole = fine.round()
    result = add_whole(whole).double()
    if like.dtype == torch.float64:  # whose 53 bits need a second helping
        finer = 2.0 ** (62 - count.bit_length())
        result.add_(add_whole(fine.sub_(whole).mul_(finer).round_()).double().mul_(1 / finer))
    return result.mul_(1 / factor).to(like.dtype)


@kernel("index_add")
def index_add(target: Tensor, axis: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    sums = scattered(lambda zeros, terms: zeros.index_add_(axis, index, terms), target, source, index.numel())
    return torch.add(target, sums, alpha=alpha)


@kernel("scatter_add")
def scatter_add(target: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    count = index.shape[axis] if index.dim() else 1
    return target + scattered(lambda zeros, terms: zeros.scatter_add_(axis, index, terms), target, source, count)


@kernel("scatter")
def scatter(target: Tensor, axis: int, index: Tensor, source: Tensor | float, *, reduce: str | None = None) -> Any:
    if reduce is None:
        return NotImplemented
    terms = source if isinstance(source, Tensor) else target.new_full(index.shape, source)
    return scatter_reduce(target, axis, index, terms, "sum" if reduce == "add" else "prod")


@kernel("scatter_reduce")
def scatter_reduce(
    target: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce in ("amax", "amin"):
        extreme: Tensor = _extreme(target, axis, index, source, reduce, include_self=include_self)
        return extreme
    if reduce not in ("sum", "mean"):
        refuse(f"A scatter with reduce={reduce!r}")
    sums = scatter_add(target if include_self else target.scatter(axis, index, 0), axis, index, source)
    if reduce == "sum":
        return sums
    counts = torch.full_like(target, include_self, dtype=torch.int64).scatter_add_(axis, index, torch.ones_like(index))
    return sums.div_(counts.clamp_(min=1))


_extreme = without_negative_zeros(torch.scatter_reduce)


@kernel("_index_put_impl")
def index_put(
    target: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    if not accumulate:
        return NotImplemented
    shapes = [each.shape for each in indices if each is not None and each.dtype not in (torch.bool, torch.uint8)]
    count = math.prod(torch.broadcast_shapes(*shapes))  # a mask names each place once
    return target + scattered(lambda zeros, terms: aten.index_put_(zeros, indices, terms, True), target, values, count)


@kernel("embedding_dense_backward")
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding_row: int, by_frequency: bool) -> Tensor:
    used, places, counts = indices.flatten().unique(return_inverse=True, return_counts=True)
    terms = grad.reshape(len(places), grad.shape[-1])
    sums = terms.new_zeros(len(used), terms.shape[1]).index_add_(0, places, terms)
    sums = sums / counts[:, None] if by_frequency else sums
    result = grad.new_zeros(rows, terms.shape[1]).index_copy_(0, used.long(), sums)
    if padding_row >= 0:
        result[padding_row] = 0
    return result


@kernel("unfold_backward")
def unfold_backward(grad: Tensor, shape: list[int], axis: int, size: int, step: int) -> Tensor:
    axis %= len(shape)
    places = torch.arange(shape[axis], device=grad.device).unfold(0, size, step).flatten()
    return grad.new_zeros(shape).index_add_(axis, places, grad.movedim(-1, axis + 1).flatten(axis, axis + 1))


@kernel("col2im")
def fold(columns: Tensor, sides: list[int], *window: list[int]) -> Tensor:
    # Unfolding the pixels' numbers tells where each term goes. The padding goes to 0, which is dropped.
    numbers = torch.arange(1, math.prod(sides) + 1, device=columns.device).double().view(1, *sides)
    places = aten.im2col(numbers, *window).long()
    terms = columns.unflatten(-2, (-1, len(places))).flatten(-2)
    sums = terms.new_zeros(*terms.shape[:-1], math.prod(sides) + 1).index_add_(-1, places.flatten(), terms)
    return torch.unflatten(sums[..., 1:], -1, sides).contiguous()


kernel("put")(indexing.put)
kernel("index_reduce")(indexing.index_reduce)
kernel("histc")(statistics.histc)


@kernel("bincount", Takes.ANYTHING)
def bincount(places: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    return NotImplemented if weights is None else statistics.bincount(places, weights, minlength)
