"""Convolutions in any number of dimensions, as exact products of matrices.

torch's own kernels are not used even in float64, since some of them take Winograd's or Fourier's way, which rounds.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.arithmetic.kernels.sums import pieces
from toolkit.arithmetic.portable.grids import in_slices, matrix_product, on_fine_grid, on_grid, product_on_grids
from toolkit.arithmetic.portable.table import kernel, natively


class _Window(NamedTuple):
    """Each of the first four has a number for each axis of the picture."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def is_pointwise(self) -> bool:
        """Such a convolution is a plain product, which needs no patches."""
        return self.groups == max(self.size) == 1 and not any(self.padding)

    def spans(self) -> list[int]:
        return [gap * (size - 1) + 1 for size, gap in zip(self.size, self.dilation, strict=True)]

    def places(self, sides: Sequence[int]) -> list[int]:
        """How many fit along each axis."""
        axes = zip(sides, self.spans(), self.stride, self.padding, strict=True)
        return [(side + 2 * pad - span) // step + 1 for side, span, step, pad in axes]


@kernel("convolution")
def convolve(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    window = _window(weight, stride, padding, dilation, groups)
    channels = len(weight) if transposed else weight.shape[1] * groups
    if inputs.dim() != weight.dim() or inputs.shape[1] != channels or inputs.dtype != weight.dtype:
        raise RuntimeError(
            f"A convolution's {weight.dtype} weight of size {list(weight.shape)} needs an input of that dtype with "
            f"{channels} channels, but got a {inputs.dtype} one of size {list(inputs.shape)}"
        )
    if transposed:
        axes = zip(inputs.shape[2:], window.spans(), window.stride, window.padding, output_padding * 3, strict=False)
        sides = [(side - 1) * step + span - 2 * pad + extra for side, span, step, pad, extra in axes]
        result = _spread(inputs, weight, window, sides)
    else:
        result = _collect(inputs, weight, window)
    return result if bias is None else result.add_(bias.view(-1, *[1] * len(window.size)))


@kernel("convolution_backward")
def convolve_backward(
    grad: Tensor,
    inputs: Tensor,
    weight: Tensor,
    bias_shape: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    window = _window(weight, stride, padding, dilation, groups)
    of_inputs = of_weight = None
    if wanted[0] and transposed:  # an output padding of a whole stride makes room for a window too many
        of_inputs = _collect(grad, weight, window)[tuple(map(slice, inputs.shape))]
    elif wanted[0]:
        of_inputs = _spread(grad, weight, window, inputs.shape[2:])
    if wanted[1]:
        of_weight = _correlate(grad, inputs, window) if transposed else _correlate(inputs, grad, window)
    return of_inputs, of_weight, grad.sum([0, *range(2, grad.dim())]) if wanted[2] else None


def _window(weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int) -> _Window:
    size = weight.shape[2:]
    stride, padding, dilation = (each * (len(size) // len(each)) for each in (stride, padding, dilation))
    return _Window(size, stride, padding, dilation, groups)


@natively
def _collect(pictures: Tensor, weight: Tensor, window: _Window) -> Tensor:
    """The plain convolution. Each picture has a grid, and so has each filter.

    It keeps more bits than other products. With 22, so many of a pretrained ResNet's activations land on the other
    side of their ReLU that its gradient is several times further off than in float32.
    """
    if min(places := window.places(pictures.shape[2:])) < 1:
        raise RuntimeError(f"A kernel of size {window.spans()} is larger than its input {list(pictures.shape[2:])}")
    result = _like(pictures, len(weight), places)
    if not result.numel():
        return result
    filters = on_fine_grid(_filters(weight, window), -1)
    for piece in _pieces(result, weight):
        if window.is_pointwise():
            slices = in_slices(_by_channel(_strided(pictures[piece], window)), 0)
            products = (product_on_grids(filters[0], each.double(), weight.dtype) for each in slices)
            _put_by_channel(result[piece], reduce(Tensor.add_, products))
        else:
            slices, outputs = in_slices(pictures[piece], [*range(1, pictures.dim())]), _grouped(result[piece], window)
            products = (product_on_grids(_patches(each, window, places), filters.mT, weight.dtype) for each in slices)
            outputs.copy_(reduce(Tensor.add_, products).view(outputs.shape))
    return result.add_(0.0)  # which settles the sign of a zero


@natively
def _spread(grad: Tensor, weight: Tensor, window: _Window, sides: Sequence[int]) -> Tensor:
    """The transposed convolution. What each tap adds is exact, and the taps are added in order."""
    result = _like(grad, weight.shape[1] * window.groups, sides)
    if not grad.numel():
        return result.zero_()
    if window.is_pointwise() and (read := _strided(result, window)).shape[2:] == grad.shape[2:]:
        if read is not result:
            result.zero_()
        _put_by_channel(read, matrix_product(weight.flatten(1).T, _by_channel(grad)))
        return result.add_(0.0)
    filters = _filters(weight, window)
    for piece in _pieces(grad, weight):
        padded, inside = _padded(result[piece], window)
        targets = _windows(padded, window, grad.shape[2:])
        terms = matrix_product(_grouped(grad[piece], window).flatten(1, -2), filters).view(targets.shape)
        for target, term in zip(_by_tap(targets, window), _by_tap(terms, window), strict=True):
            target.add_(term)
        result[piece] = inside
    return result


@natively
def _correlate(pictures: Tensor, grad: Tensor, window: _Window) -> Tensor:
    """The weight's gradient. Each channel of the two has a grid."""
    shape = (grad.shape[1], *window.size, pictures.shape[1] // window.groups)
    result, axes = grad.new_zeros(shape, dtype=torch.float64), [0, *range(2, grad.dim())]
    if window.is_pointwise() and grad.numel() and (read := _strided(pictures, window)).shape[2:] == grad.shape[2:]:
        result.add_(matrix_product(_by_channel(grad), _by_channel(read).T).view(shape))
    else:
        for piece in _pieces(grad, result.movedim(-1, 1)):
            patches = _patches(on_grid(pictures[piece], axes), window, grad.shape[2:])
            pulls = _by_channel(on_grid(grad[piece], axes)).double().unflatten(0, (window.groups, -1))
            result.add_(product_on_grids(pulls, patches, grad.dtype).view(shape))
    return result.movedim(-1, 1).to(grad.dtype, memory_format=torch.contiguous_format, copy=True)


def _strided(pictures: Tensor, window: _Window) -> Tensor:
    steps = tuple(slice(None, None, step) for step in (1, 1, *window.stride))
    return pictures[steps] if max(window.stride) > 1 else pictures


def _by_channel(pictures: Tensor) -> Tensor:
    """[channels, batch and places]"""
    return pictures.transpose(0, 1).flatten(1)


def _put_by_channel(pictures: Tensor, rows: Tensor) -> None:
    (target := pictures.transpose(0, 1)).copy_(rows.view(target.shape))


def _by_tap(windows: Tensor, window: _Window) -> list[Tensor]:
    taps = [windows]
    for axis in range(-1 - len(window.size), -1):
        taps = [tap for each in taps for tap in each.unbind(axis)]
    return taps


def _like(pictures: Tensor, channels: int, sides: Sequence[int]) -> Tensor:
    """An empty batch, with the channels last in memory if those of `pictures` are."""
    if pictures.is_contiguous() or not pictures.movedim(1, -1).is_contiguous():
        return pictures.new_empty(len(pictures), channels, *sides)
    return pictures.new_empty(len(pictures), *sides, channels).movedim(-1, 1)


def _pieces(outputs: Tensor, weight: Tensor) -> list[slice]:
    return pieces(len(outputs), 4 * math.prod(outputs.shape[2:]) * weight[0].numel())


def _filters(weight: Tensor, window: _Window) -> Tensor:
    """[groups, filters, taps and channels]"""
    return weight.movedim(1, -1).reshape(window.groups, -1, weight[0].numel())


def _grouped(pictures: Tensor, window: _Window) -> Tensor:
    """A view [groups, batch, *sides, channels]."""
    batch, channels, *sides = pictures.shape
    return pictures.view(batch, window.groups, channels // window.groups, *sides).movedim((1, 2), (0, -1))


def _padded(like: Tensor, window: _Window) -> tuple[Tensor, Tensor]:
    """Zeros [batch, channels, *sides] with the padding around them, and the view within it. The channels lie last."""
    sides = [side + 2 * pad for side, pad in zip(like.shape[2:], window.padding, strict=True)]
    padded = like.new_zeros(len(like), *sides, like.shape[1], dtype=torch.float64).movedim(-1, 1)
    first = sum(pad * step for pad, step in zip(window.padding, padded.stride()[2:], strict=True))
    return padded, padded.as_strided(like.shape, padded.stride(), first)


def _windows(padded: Tensor, window: _Window, places: Sequence[int]) -> Tensor:
    """A view [groups, batch, *places, *taps, channels]."""
    grouped = _grouped(padded, window)
    steps = grouped.stride()[2:-1]
    by_place, by_tap = ([a * b for a, b in zip(steps, each, strict=True)] for each in (window.stride, window.dilation))
    shape = (*grouped.shape[:2], *places, *window.size, grouped.shape[-1])
    return grouped.as_strided(shape, (*grouped.stride()[:2], *by_place, *by_tap, grouped.stride(-1)))


def _patches(pictures: Tensor, window: _Window, places: Sequence[int]) -> Tensor:
    """[groups, batch and places, taps and channels]"""
    padded, inside = _padded(pictures, window)
    inside.copy_(pictures)
    return _windows(padded, window, places).reshape(window.groups, len(pictures) * math.prod(places), -1)
