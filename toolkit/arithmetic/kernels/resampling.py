"""The backward passes of interpolation, average pooling and padding, which all treat each axis alone."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .sums import pieces, wide


class Taps(NamedTuple):
    """Along one axis, the inputs that each output reads and their weights, both [outputs, taps]."""

    places: Tensor
    weights: Tensor


# From the outputs' positions, the number of inputs, the inputs for each output, and `align_corners`.
Filter = Callable[[Tensor, int, float, bool], Taps]


def interpolation_backward(
    taps_of: Filter,
    grad: Tensor,
    output_size: list[int],
    input_size: list[int],
    align_corners: bool,
    *scales: float | None,
) -> Tensor:
    sizes = input_size[2:]
    if list(output_size) == list(sizes):  # torch then copies, whatever the scales
        return grad.clone()
    axes = []
    for size, count, scale in zip(sizes, output_size, (*scales, None, None, None), strict=False):
        if align_corners:
            step = (size - 1) / (count - 1) if count > 1 else 0.0
        else:
            step = 1 / scale if scale else size / count
        axes.append(taps_of(torch.arange(count, dtype=wide(grad.dtype), device=grad.device), size, step, align_corners))
    return _spread(grad, sizes, axes)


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


def adaptive_average_backward(dimensions: int, grad: Tensor, inputs: Tensor) -> Tensor:
    sizes, axes = inputs.shape[-dimensions:], []
    for size, count in zip(sizes, grad.shape[-dimensions:], strict=True):
        outputs = torch.arange(count, device=grad.device)
        starts, ends = outputs * size // count, ((outputs + 1) * size + count - 1) // count
        longest = size // count + (2 if size % count else 0)
        axes.append(_windows(starts, ends, longest, (ends - starts).to(wide(grad.dtype))))
    return _spread(grad, sizes, axes)


def average_pool_backward(
    grad: Tensor,
    inputs: Tensor,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    sizes, axes = inputs.shape[-3:], []
    for axis, (size, count) in enumerate(zip(sizes, grad.shape[-3:], strict=True)):
        length, step, pad = (each[axis % len(each)] for each in (kernel, stride or kernel, padding))
        padded_starts = torch.arange(count, device=grad.device) * step - pad
        padded_ends = (padded_starts + length).clamp(max=size + pad)
        starts, ends = padded_starts.clamp(min=0), padded_ends.clamp(max=size)
        counted = padded_ends - padded_starts if counts_padding else ends - starts
        if divisor:
            counted = torch.full_like(counted, 1 if axis else divisor)
        axes.append(_windows(starts, ends, length, counted.to(wide(grad.dtype))))
    return _spread(grad, sizes, axes)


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
