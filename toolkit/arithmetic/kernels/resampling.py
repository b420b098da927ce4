"""Interpolation, average pooling and padding, which all treat each axis alone.

torch refuses only their backward passes. Portable arithmetic takes the forward ones from here too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .sums import pieces, wide


class Taps(NamedTuple):
    """Along one axis, the inputs that each output reads and their weights, both [outputs, taps]."""

    places: Tensor
    weights: Tensor


# From the outputs' positions, the number of inputs, the inputs for each output, and `align_corners`.
Filter = Callable[[Tensor, int, float, bool], Taps]


def interpolation(
    taps_of: Filter, inputs: Tensor, output_size: list[int], align_corners: bool, *scales: float | None
) -> Tensor:
    sizes = inputs.shape[2:]
    if list(output_size) == list(sizes):  # torch then copies, whatever the scales
        return inputs.clone()
    return _collect(inputs, _interpolation_axes(taps_of, inputs, sizes, output_size, align_corners, scales))


def interpolation_backward(
    taps_of: Filter,
    grad: Tensor,
    output_size: list[int],
    input_size: list[int],
    align_corners: bool,
    *scales: float | None,
) -> Tensor:
    sizes = input_size[2:]
    if list(output_size) == list(sizes):
        return grad.clone()
    return _spread(grad, sizes, _interpolation_axes(taps_of, grad, sizes, output_size, align_corners, scales))


def nearest(outputs: Tensor, size: int, step: float, align_corners: bool, offset: float = 0.0) -> Taps:
    places = ((outputs + offset) * step).floor().clamp(max=size - 1)[:, None]
    return Taps(places.long(), torch.ones_like(places))


def linear(outputs: Tensor, size: int, step: float, align_corners: bool) -> Taps:
    centres = _centres(outputs, step, align_corners).clamp(0, size - 1)
    places = _runs(centres.floor(), 2)
    return Taps(places.clamp(max=size - 1).long(), _triangle(places - centres[:, None]))


def cubic(outputs: Tensor, size: int, step: float, align_corners: bool) -> Taps:
    centres = _centres(outputs, step, align_corners)
    places = _runs(centres.floor() - 1, 4)
    return Taps(places.clamp(0, size - 1).long(), cubic_weight(places - centres[:, None]))


def smoothed_linear(outputs: Tensor, size: int, step: float, align_corners: bool) -> Taps:
    return _antialiased(outputs, size, step, 1, _triangle)


def smoothed_cubic(outputs: Tensor, size: int, step: float, align_corners: bool) -> Taps:
    return _antialiased(outputs, size, step, 2, lambda offsets: cubic_weight(offsets, a=-0.5))


def cubic_weight(offsets: Tensor, a: float = -0.75) -> Tensor:
    """Keys's cubic convolution kernel."""
    x = offsets.abs().clamp(max=2)
    return torch.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (x - 2) ** 2)


def cubic_slope(offsets: Tensor, a: float = -0.75) -> Tensor:
    x = offsets.abs()
    return offsets.sign() * torch.where(x <= 1, (3 * (a + 2) * x - 2 * (a + 3)) * x, a * (x - 2) * (3 * x - 4))


def adaptive_average(inputs: Tensor, counts: list[int]) -> Tensor:
    return _collect(inputs, _adaptive_axes(inputs, counts))


def adaptive_average_backward(dimensions: int, grad: Tensor, inputs: Tensor) -> Tensor:
    return _spread(grad, inputs.shape[-dimensions:], _adaptive_axes(inputs, grad.shape[-dimensions:]))


def average_pool(dimensions: int, inputs: Tensor, *window: Any) -> Tensor:
    return _collect(inputs, _pooling_axes(dimensions, inputs, *window))


def average_pool_backward(dimensions: int, grad: Tensor, inputs: Tensor, *window: Any) -> Tensor:
    return _spread(grad, inputs.shape[-dimensions:], _pooling_axes(dimensions, inputs, *window))


def pad_backward(source_of: Callable[[Tensor, int], Tensor], grad: Tensor, inputs: Tensor, pads: list[int]) -> Tensor:
    dimensions = len(pads) // 2
    sizes, axes = inputs.shape[-dimensions:], []
    for size, count, before in zip(sizes, grad.shape[-dimensions:], pads[-2::-2], strict=True):
        places = source_of(torch.arange(-before, count - before, device=grad.device), size - 1)[:, None]
        axes.append(Taps(places, torch.ones_like(places, dtype=wide(grad.dtype))))
    return _spread(grad, sizes, axes)


def reflected(places: Tensor, last: int) -> Tensor:
    return last - (last - places.abs()).abs()


def replicated(places: Tensor, last: int) -> Tensor:
    return places.clamp(0, last)


def _interpolation_axes(
    taps_of: Filter,
    like: Tensor,
    sizes: Sequence[int],
    counts: Sequence[int],
    align_corners: bool,
    scales: Sequence[float | None],
) -> list[Taps]:
    axes = []
    for size, count, scale in zip(sizes, counts, (*scales, None, None, None), strict=False):
        if align_corners:
            step = (size - 1) / (count - 1) if count > 1 else 0.0
        else:
            step = 1 / scale if scale else size / count
        axes.append(taps_of(torch.arange(count, dtype=wide(like.dtype), device=like.device), size, step, align_corners))
    return axes


def _adaptive_axes(inputs: Tensor, counts: Sequence[int]) -> list[Taps]:
    axes = []
    for size, count in zip(inputs.shape[-len(counts) :], counts, strict=True):
        outputs = torch.arange(count, device=inputs.device)
        starts, ends = outputs * size // count, ((outputs + 1) * size + count - 1) // count
        longest = size // count + (2 if size % count else 0)
        axes.append(_windows(starts, ends, longest, (ends - starts).to(wide(inputs.dtype))))
    return axes


def _pooling_axes(
    dimensions: int,
    inputs: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> list[Taps]:
    axes = []
    for axis, size in enumerate(inputs.shape[-dimensions:]):
        length, step, pad = (each[axis % len(each)] for each in (kernel, stride or kernel, padding))
        # No window starts in the padding at the end.
        end = min(size + 2 * pad - length + (step if ceil_mode else 1), size + pad)
        padded_starts = torch.arange(-pad, end - pad, step, device=inputs.device)
        padded_ends = (padded_starts + length).clamp(max=size + pad)
        starts, ends = padded_starts.clamp(min=0), padded_ends.clamp(max=size)
        counted = padded_ends - padded_starts if counts_padding else ends - starts
        if divisor:
            counted = torch.full_like(counted, 1 if axis else divisor)
        axes.append(_windows(starts, ends, length, counted.to(wide(inputs.dtype))))
    return axes


def _collect(inputs: Tensor, axes: list[Taps]) -> Tensor:
    """Give each output the weighted sum of the inputs that it reads, along each of the last axes in turn."""
    result = inputs
    for axis, (places, weights) in zip(range(-len(axes), 0), axes, strict=True):
        read = result.index_select(axis, places.T.flatten()).unflatten(axis, places.T.shape)
        result = read.mul_(weights.T.view(*places.T.shape, *[1] * (-1 - axis))).sum(axis - 1)
    return result


def _spread(grad: Tensor, sizes: Sequence[int], axes: list[Taps]) -> Tensor:
    """Hand each output's gradient to the inputs that it read, along each of the last axes in turn."""
    result = grad
    for axis, size, (places, weights) in zip(range(-len(sizes), 0), sizes, axes, strict=True):
        rows = result.movedim(axis, 0)
        sums = rows.new_zeros(size, *rows.shape[1:], dtype=wide(grad.dtype))
        weights = weights.view(*weights.shape, *[1] * (rows.dim() - 1))
        for piece in pieces(len(rows), places.shape[1] * math.prod(rows.shape[1:])):
            terms = rows[piece, None].contiguous() * weights[piece]
            sums.index_add_(0, places[piece].flatten(), terms.flatten(0, 1))
        result = sums.movedim(0, axis)
    return result.to(grad.dtype)


def _centres(outputs: Tensor, step: float, align_corners: bool) -> Tensor:
    return step * outputs if align_corners else step * (outputs + 0.5) - 0.5


def _runs(starts: Tensor, length: int) -> Tensor:
    return starts[:, None] + torch.arange(length, device=starts.device)


def _triangle(offsets: Tensor) -> Tensor:
    return (1 - offsets.abs()).clamp(min=0)


def _antialiased(outputs: Tensor, size: int, step: float, radius: int, weight: Callable[[Tensor], Tensor]) -> Taps:
    """The filter widens as the picture shrinks, and is cut off at the picture's edges."""
    stretch, centres = max(step, 1), step * (outputs + 0.5)
    places = _runs((centres - radius * stretch + 0.5).floor().clamp(min=0), math.ceil(2 * radius * stretch) + 1)
    weights = weight((places + 0.5 - centres[:, None]) / stretch) * (places < size)
    return Taps(places.clamp(max=size - 1).long(), weights / weights.sum(1, keepdim=True))


def _windows(starts: Tensor, ends: Tensor, longest: int, divisors: Tensor) -> Taps:
    places, lasts = _runs(starts, longest), ends[:, None] - 1
    return Taps(places.minimum(lasts), (places <= lasts) / divisors[:, None])
