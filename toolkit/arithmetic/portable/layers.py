"""Layers that torch puts together in one way for each device, or in an order that it leaves to its compiler.

Autograd follows these, so they need no gradients of their own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from toolkit.arithmetic.portable.table import Takes, kernel, refuse
from toolkit.system.operators import inner_operator

_SUM, _MEAN, _MAX = range(3)


@kernel("linear", Takes.GRAPH)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() != 2:
        return x @ weight if bias is None else x @ weight + bias
    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    result = rows.mm(weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    # Unlike `view`, this lets a later operation change the result in place at no cost.
    return result if x.dim() == 2 else inner_operator("unsafe_view")(result, [*x.shape[:-1], len(weight)])


@kernel("dropout", Takes.GRAPH)
def dropout(x: Tensor, chance: float, is_training: bool) -> Tensor:
    if not is_training or not chance:
        return x
    kept = x.new_empty(x.shape).bernoulli_(1 - chance)
    return x * (kept.mul_(1 / (1 - chance)) if chance < 1 else kept)


@kernel("scaled_dot_product_attention", Takes.GRAPH)
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout_chance: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        keys, values = (each.repeat_interleave(queries.shape[-3] // each.shape[-3], -3) for each in (keys, values))
    scores = (queries * (1 / math.sqrt(queries.shape[-1]) if scale is None else scale)) @ keys.mT
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
    if mask is not None and mask.dtype == torch.bool:
        mask = scores.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
    scores = scores if mask is None else scores + mask
    return dropout(inner_operator("safe_softmax")(scores, -1), dropout_chance, True) @ values


@kernel("rms_norm", Takes.GRAPH)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    squares = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    normed = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return normed if weight is None else normed * weight


@kernel("_weight_norm", Takes.GRAPH)
def weight_norm(directions: Tensor, lengths: Tensor, axis: int = 0) -> Tensor:
    return directions * (lengths / torch.norm_except_dim(directions, 2, axis))


@kernel("cdist", Takes.GRAPH)
def distances(first: Tensor, second: Tensor, order: float = 2.0, mode: int | None = None) -> Any:
    # torch's rule for going through a product of matrices, which is quick and less accurate.
    if order == 2 and (mode == 1 or (not mode and max(first.shape[-2], second.shape[-2]) > 25)):
        return inner_operator("euclidean_dist")(first, second)
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), order, -1)


@kernel("pdist", Takes.GRAPH)
def distances_within(rows: Tensor, order: float = 2.0) -> Any:
    first, second = torch.triu_indices(len(rows), len(rows), 1, device=rows.device)
    return torch.linalg.vector_norm(rows[first] - rows[second], order, -1)


@kernel("diff", Takes.GRAPH)
def differences(x: Tensor, times: int = 1, axis: int = -1, *ends: Tensor | None) -> Tensor:
    before, after = (*ends, None, None)[:2]
    x = torch.cat([each for each in (before, x, after) if each is not None], axis) if times else x.clone()
    for length in range(x.shape[axis] - 1, -1, -1)[:times]:
        earlier, later = x.narrow(axis, 0, length), x.narrow(axis, 1, length)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@kernel("cov", Takes.GRAPH)
def covariance(rows: Tensor, *, correction: int = 1, **weights: Tensor | None) -> Tensor:
    if any(each is not None for each in weights.values()):
        refuse("A covariance with weights")
    rows = torch.atleast_2d(rows)
    apart = rows - rows.sum(1, keepdim=True) / rows.shape[1]
    return (apart @ apart.T / max(rows.shape[1] - correction, 0)).squeeze()


@kernel("corrcoef", Takes.GRAPH)
def correlation(rows: Tensor) -> Tensor:
    joint: Tensor = torch.atleast_2d(covariance(rows))
    spreads = joint.diagonal().sqrt()
    return (joint / spreads[:, None] / spreads).clamp(-1, 1).squeeze()


@kernel("embedding_bag", Takes.GRAPH)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    starts: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_end: bool = False,
    padding_row: int | None = None,
) -> tuple[Tensor, ...]:
    bags = torch.bucketize(torch.arange(len(indices), device=indices.device), starts, right=True) - 1
    count = len(starts) - has_end
    counts = (bags < count) & (indices != (-1 if padding_row is None else padding_row % len(table)))
    rows = functional.embedding(indices[counts], table, scale_grad_by_freq=by_frequency, sparse=is_sparse)
    rows = rows if weights is None else rows * weights[counts, None]
    places, reduce = bags[counts, None].expand_as(rows), {_SUM: "sum", _MEAN: "mean", _MAX: "amax"}[mode]
    result = table.new_zeros(count, table.shape[1]).scatter_reduce(0, places, rows, reduce, include_self=False)
    return result, bags, bags.new_empty(0), bags.new_empty(0)  # torch's own backward pass alone needs the last three
