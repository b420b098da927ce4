"""Batch, layer and group norms, and limits on a row's norm."""

import math

import torch
from torch import Tensor

from toolkit.arithmetic.portable.sums import mean, total
from toolkit.arithmetic.portable.table import Takes, kernel

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def _centred(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, that mean, and the variance."""
    centre = mean(x, axes, keepdim=True)
    apart = x - centre
    return apart, centre, mean(apart * apart, axes, keepdim=True)


def _affine(fresh: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    fresh = fresh if weight is None else fresh.mul_(weight.view(shape))
    return fresh if bias is None else fresh.add_(bias.view(shape))


def _through_the_statistics(grad: Tensor, normed: Tensor, scale: Tensor, axes: list[int]) -> Tensor:
    """The gradient of `x`, given that of `normed`, which is `x` less its mean, times `scale`."""
    along = mean(grad * normed, axes, keepdim=True)
    return (grad - mean(grad, axes, keepdim=True)).sub_(normed * along).mul_(scale)


@kernel("native_layer_norm")
def layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if list(x.shape[-len(shape) :]) != list(shape):
        raise RuntimeError(f"A layer norm over {list(shape)} got an input of size {list(x.shape)}")
    apart, centre, variance = _centred(x.contiguous(), list(range(-len(shape), 0)))
    scale = variance.add_(eps).rsqrt()
    return _affine(apart.mul_(scale), weight, bias, shape), centre, scale


@kernel("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    centre: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> Gradients:
    normed, axes = (x - centre).mul_(scale), list(range(-len(shape), 0))
    return (
        _through_the_statistics(grad if weight is None else grad * weight, normed, scale, axes) if wanted[0] else None,
        total((grad * normed).reshape(-1, *shape), 0) if wanted[1] else None,
        total(grad.reshape(-1, *shape), 0) if wanted[2] else None,
    )


@kernel("native_group_norm")
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    apart, centre, variance = _centred(x.reshape(batch, groups, channels // groups * places), [2])
    scale = variance.add_(eps).rsqrt()
    result = _affine(apart.mul_(scale).reshape(batch, channels, places), weight, bias, [channels, 1])
    return result.reshape(x.shape), centre.squeeze(2), scale.squeeze(2)


@kernel("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    centre: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    places: int,
    groups: int,
    wanted: list[bool],
) -> Gradients:
    by_group, grad = (batch, groups, channels // groups * places), grad.reshape(batch, channels, places)
    normed = (x.reshape(by_group) - centre[..., None]).mul_(scale[..., None])
    weighted = (grad if weight is None else grad * weight[:, None]).reshape(by_group)
    return (
        _through_the_statistics(weighted, normed, scale[..., None], [2]).reshape(x.shape) if wanted[0] else None,
        total(grad * normed.reshape(grad.shape), [0, 2]) if wanted[1] else None,
        total(grad, [0, 2]) if wanted[2] else None,
    )


@kernel("native_batch_norm")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    is_training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    channels = _Channels(x)
    if is_training:
        centre = channels.total(x).div_(channels.count)
        apart = x - channels.spread(centre)
        variance = channels.total(apart * apart).div_(channels.count)
        if running_mean is not None and running_variance is not None:
            running_mean.mul_(1 - momentum).add_(centre * momentum)
            running_variance.mul_(1 - momentum).add_(variance * (momentum * channels.count / (channels.count - 1)))
    else:
        assert running_mean is not None and running_variance is not None
        apart, centre, variance = x - channels.spread(running_mean), running_mean.clone(), running_variance
    scale = (variance + eps).rsqrt()
    apart.mul_(channels.spread(scale if weight is None else scale * weight))
    return apart if bias is None else apart.add_(channels.spread(bias)), centre, scale


@kernel("native_batch_norm_backward")
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    centre: Tensor,
    scale: Tensor,
    is_training: bool,
    eps: float,
    wanted: list[bool],
) -> Gradients:
    channels = _Channels(x)
    apart = x - channels.spread(centre)
    of_weight, of_bias = channels.total(grad * apart).mul_(scale), channels.total(grad)
    factor = channels.spread(scale if weight is None else scale * weight)
    if is_training:
        apart.mul_(channels.spread((of_weight * scale).div_(-channels.count))).add_(grad)
        of_x = apart.sub_(channels.spread(of_bias / channels.count)).mul_(factor)
    else:
        of_x = grad * factor
    return of_x if wanted[0] else None, of_weight if wanted[1] else None, of_bias if wanted[2] else None


class _Channels:
    """Of a tensor [batch, channels, *places]."""

    def __init__(self, x: Tensor) -> None:
        places = math.prod(x.shape[2:])
        self.count, self._shape = len(x) * places, (-1, *[1] * (x.dim() - 2))
        # torch's loops are slow over short runs, so a few places each get a copy of their channel's number.
        self._copies = x.shape[1:] if 1 < places < 64 and x.is_contiguous() else None

    def total(self, x: Tensor) -> Tensor:
        return total(x, [0, *range(2, x.dim())])

    def spread(self, numbers: Tensor) -> Tensor:
        numbers = numbers.view(self._shape)
        return numbers.expand(self._copies).contiguous() if self._copies else numbers


@kernel("renorm", Takes.GRAPH)
def limit_norms(x: Tensor, order: float, axis: int, limit: float) -> Tensor:
    """torch's formula for its gradient works in float64 on a CPU, and in float32 on a GPU."""
    others = [each for each in range(x.dim()) if each != axis % x.dim()]
    norms = torch.linalg.vector_norm(x, order, others, keepdim=True)
    return x * torch.where(norms > limit, limit / (norms + 1e-7), 1)


@kernel("embedding_renorm")
def limit_rows(table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    rows = indices.unique().long()
    return table.index_copy_(0, rows, limit_norms(table[rows], order, 0, limit))
