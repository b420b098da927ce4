"""Operations that write to the places that an index names, where two may name the same."""

import math
from typing import Any

import torch
from torch import Tensor

from .sums import wide


def max_pool_backward(dimensions: int, grad: Tensor, inputs: Tensor, *rest: Any) -> Tensor:
    """Every kind of max pooling has the winners' indices as its last argument."""
    planes, cells = math.prod(inputs.shape[:-dimensions]), math.prod(inputs.shape[-dimensions:])
    firsts = torch.arange(planes, device=grad.device).view(*inputs.shape[:-dimensions], 1) * cells
    places = firsts + rest[-1].flatten(-dimensions)
    sums = grad.new_zeros(inputs.numel(), dtype=wide(grad.dtype))
    return sums.index_add_(0, places.flatten(), grad.flatten().to(sums.dtype)).view(inputs.shape).to(grad.dtype)


def max_unpool(values: Tensor, indices: Tensor, sizes: list[int], *stride_and_padding: list[int]) -> Tensor:
    if indices.shape != values.shape:
        raise RuntimeError(f"max_unpool got indices of shape {list(indices.shape)} for values of {list(values.shape)}")
    first = values.dim() - len(sizes)
    planes = values.new_zeros(*values.shape[:first], math.prod(sizes))
    result: Tensor = planes.scatter_(-1, indices.flatten(first), values.flatten(first)).unflatten(-1, sizes)
    is_channels_last = first == 2 and values.is_contiguous(memory_format=torch.channels_last)
    # As in torch, only the CPU's kernel keeps that layout.
    keeps_layout = is_channels_last and values.is_cpu and not values.is_contiguous()
    return result.contiguous(memory_format=torch.channels_last) if keeps_layout else result


def put(target: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return target.flatten().index_put((index.flatten(),), source.reshape(index.numel()), accumulate).view(target.shape)


def index_reduce(
    target: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    places = index.long().expand(source.movedim(dim, -1).shape or (1,)).movedim(-1, dim)
    return target.scatter_reduce(dim, places, source, reduce, include_self=include_self)


def max_embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    bags: Tensor,
    bag_sizes: Tensor,
    winners: Tensor,
    row_count: int,
    scales_by_frequency: bool,
    mode: int,
    sample_weights: Tensor | None,
    padding_row: int = -1,
) -> Tensor:
    """torch refuses no other mode."""
    counts = (bag_sizes[: len(grad), None] > 0) & (winners >= 0) & (winners != padding_row)
    sums = grad.new_zeros(row_count, grad.shape[1], dtype=wide(grad.dtype))
    return sums.scatter_add_(0, winners.where(counts, 0).long(), grad.where(counts, 0).to(sums.dtype)).to(grad.dtype)
