"""`grid_sample` in two and three dimensions. Only portable arithmetic needs the forward pass."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .resampling import cubic_slope, cubic_weight
from .sums import pieces, wide

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_TAPS = {BILINEAR: 2, NEAREST: 1, BICUBIC: 4}
# Each tap also has an index, which is sorted. That takes about as much memory as this many channels.
_INDEX_COST = 8


class _Axis(NamedTuple):
    """For one axis, each [batch, points, taps]. Outside the input, weights and slopes are 0."""

    places: Tensor
    weights: Tensor
    slopes: Tensor  # of the weights, with respect to the grid


def forward(inputs: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    points, values = grid.flatten(1, -2), inputs.flatten(2)
    result = inputs.new_empty(*values.shape[:2], points.shape[1])
    for piece, axes, places in _taps(inputs, points, mode, padding, align_corners):
        result[:, :, piece] = (_read(values, places) * _joint([each.weights for each in axes])[:, None]).sum(3)
    return result.view(*values.shape[:2], *grid.shape[1:-1])


def backward(
    grad: Tensor, inputs: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, wanted: list[bool]
) -> tuple[Tensor | None, Tensor]:
    (batch, channels, *sizes), dtype = inputs.shape, wide(inputs.dtype)
    cells, points, grads, values = math.prod(sizes), grid.flatten(1, -2), grad.flatten(2), inputs.flatten(2)
    sums = inputs.new_zeros(batch * cells if wanted[0] else 0, channels, dtype=dtype)
    grid_grad = grid.new_zeros(points.shape)
    firsts = torch.arange(batch, device=grid.device).view(-1, 1, 1) * cells
    for piece, axes, places in _taps(inputs, points, mode, padding, align_corners):
        own_grads = grads[:, :, piece].to(dtype)
        if wanted[0]:
            terms = _joint([each.weights for each in axes])[..., None] * own_grads.mT.contiguous()[:, :, None]
            sums.index_add_(0, (firsts + places).flatten(), terms.flatten(0, 2))
        if wanted[1] and mode != NEAREST:
            pulls = (_read(values, places) * own_grads[..., None]).sum(1)
            for index, axis in enumerate(axes):
                slopes = _joint([each.slopes if each is axis else each.weights for each in axes])
                grid_grad[:, piece, -1 - index] = (pulls * slopes).where(slopes != 0, 0).sum(2)
    if not wanted[0]:
        return None, grid_grad.view(grid.shape)
    by_channel = sums.view(batch, *sizes, channels).movedim(-1, 1)
    return inputs.new_empty(inputs.shape).copy_(by_channel), grid_grad.view(grid.shape)


def cudnn_backward(inputs: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    return backward(grad, inputs, grid, BILINEAR, ZEROS, True, [True, True])


def _taps(
    inputs: Tensor, points: Tensor, mode: int, padding: int, align_corners: bool
) -> Iterator[tuple[slice, list[_Axis], Tensor]]:
    """For each piece of the points, its axes and the cells [batch, points, taps] that it reads."""
    batch, channels, *sizes = inputs.shape
    for piece in pieces(points.shape[1], batch * _TAPS[mode] ** len(sizes) * (channels + _INDEX_COST)):
        # A grid names the last axis first.
        coordinates = points[:, piece].to(wide(inputs.dtype)).unbind(-1)[::-1]
        axes = [_axis(*each, mode, padding, align_corners) for each in zip(coordinates, sizes, strict=True)]
        places = axes[0].places
        for axis, size in zip(axes[1:], sizes[1:], strict=True):
            places = (places[..., None] * size + axis.places[..., None, :]).flatten(2)
        yield piece, axes, places


def _read(values: Tensor, places: Tensor) -> Tensor:
    read = values.gather(2, places.flatten(1)[:, None].expand(-1, values.shape[1], -1))
    return read.view(*values.shape[:2], *places.shape[1:])


def _axis(coordinates: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> _Axis:
    if align_corners:
        centres, pace = (coordinates[..., None] + 1) / 2 * (size - 1), (size - 1) / 2
    else:
        centres, pace = ((coordinates[..., None] + 1) * size - 1) / 2, size / 2
    steps = torch.arange(_TAPS[mode], device=centres.device)
    if mode == BICUBIC:  # which pads each tap, where the others pad the point
        places = centres.floor() - 1 + steps
        weights, slopes = cubic_weight(centres - places), cubic_slope(centres - places)
        places, _ = _padded(places, size, padding, align_corners)
    else:
        centres, direction = _padded(centres, size, padding, align_corners)
        places = centres.round() if mode == NEAREST else centres.floor() + steps
        weights = torch.ones_like(places) if mode == NEAREST else 1 - (centres - places).abs()
        slopes = direction * (2 * steps - 1)
    inside = (places >= 0) & (places < size)
    # The taps outside wrap around, since terms that pile up on one cell are added one by one.
    wrapped = places.nan_to_num(0, 0, 0).remainder(size).long()
    return _Axis(wrapped, weights.where(inside, 0), (slopes * pace).where(inside, 0))


def _padded(places: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Where the padding takes each place, and the slope of that: 1, 0 or -1."""
    direction = torch.ones_like(places)
    if padding == ZEROS:
        return places, direction
    edge, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding == REFLECTION and span:
        distances = (places - edge).abs()
        is_mirrored, rest = (distances / span).floor() % 2 == 1, distances.fmod(span)
        direction = direction.where(is_mirrored == (places < edge), -1)
        places = edge + torch.where(is_mirrored, span - rest, rest)
    return places.clamp(0, size - 1), direction.where((places > 0) & (places < size - 1), 0)


def _joint(factors: list[Tensor]) -> Tensor:
    """The product for each combination of the axes' taps."""
    return reduce(lambda joint, factor: (joint[..., None] * factor[..., None, :]).flatten(2), factors)
