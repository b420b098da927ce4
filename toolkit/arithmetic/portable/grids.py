"""Products of matrices whose sums are exact, and so have no order.

Each row of the left matrix and each column of the right one is rounded to a grid of 22 bits below its largest number.
512 products of such numbers add up within the 53 bits of a float64, so any kernel that only multiplies and adds gives
the same sum. Longer sums are made of such chunks, which are added in order.
"""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from toolkit.arithmetic.kernels.sums import pieces

CHUNK = 512
# The most numbers in the products of all chunks, if those are made in one call. It changes no result.
_AT_ONCE = 2**17
# As tensors, they spare each call a conversion.
_EXPONENT_BITS, _SIX = (
    torch.tensor(0x7F800000, dtype=torch.int32, device="cpu"),
    torch.tensor(6.0, device="cpu").float(),
)
_LEAST_NORMAL = 0x00800000

# Call the functions of this file only within `natively`.


def on_grid(values: Tensor, axes: list[int] | int) -> Tensor:
    """With 22 bits. The numbers along `axes` share a grid, here and below, and float64 ones stay as they are."""
    return values if values.dtype == torch.float64 else _rounded(values, _top_powers(values, axes).mul_(_SIX))


def on_fine_grid(values: Tensor, axes: list[int] | int, bits: int = 29) -> Tensor:
    """In float64. With 29 bits, it makes exact products with `in_slices`."""
    if values.dtype == torch.float64:
        return values
    # The pivot is made from bits, so that it stays finite beside an infinite value.
    moved = (1023 - 127 + 53 - bits) * 2**52 + 2**51
    pivot = _top_exponents(values, axes).long().mul_(2**29).add_(moved).view(torch.float64)
    return values.double().add_(pivot).sub_(pivot)


def in_slices(values: Tensor, axes: list[int] | int) -> list[Tensor]:
    """Two of 15 bits each, which add up to the values with 31."""
    if values.dtype == torch.float64:
        return [values]
    pivot = _top_powers(values, axes).mul_(3 * 2.0**8)
    upper = _rounded(values, pivot)
    return [upper, _rounded(values - upper, pivot.mul_(2.0**-16))]


def _rounded(values: Tensor, pivot: Tensor) -> Tensor:
    """To the last place of the pivot, which is 1.5 times a power of two, and so large that no sum leaves its range."""
    return (values + pivot).sub_(pivot)


def _top_exponents(values: Tensor, axes: list[int] | int) -> Tensor:
    return (values.view(torch.int32) & _EXPONENT_BITS).amax(axes, keepdim=True)


def _top_powers(values: Tensor, axes: list[int] | int) -> Tensor:
    """The power of two at or below the largest magnitude."""
    return _top_exponents(values, axes).clamp_(min=_LEAST_NORMAL).view(torch.float32)


def matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """In float64, of matrices or batches of them. Each chunk has its own grids, or many small terms would vanish."""
    if left.dtype == torch.float64:
        return _term_by_term(left, right)
    count, rest = divmod(left.shape[-1], CHUNK)
    if count + bool(rest) <= 1:
        return on_grid(left, -1).double() @ on_grid(right, -2).double()
    if not rest and left.numel() // CHUNK * right.shape[-1] <= _AT_ONCE:
        by_chunk = left.unflatten(-1, (count, CHUNK)).transpose(-2, -3), right.unflatten(-2, (count, CHUNK))
        return reduce(Tensor.add_, matrix_product(*by_chunk).unbind(-3))
    return reduce(Tensor.add_, map(matrix_product, left.split(CHUNK, -1), right.split(CHUNK, -2)))


def product_on_grids(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Of float64 copies of numbers of `dtype`, with each row of `left` and each column of `right` on one grid."""
    if dtype == torch.float64:
        return _term_by_term(left, right)
    if left.shape[-1] <= CHUNK:
        return left @ right
    return reduce(Tensor.add_, map(torch.matmul, left.split(CHUNK, -1), right.split(CHUNK, -2)))


def folded(join: Callable[..., Tensor], values: Tensor, axis: int) -> Tensor:
    """The first half along `axis`, joined with the second."""
    half, is_odd = divmod(values.shape[axis], 2)
    result = join(values.narrow(axis, 0, half), values.narrow(axis, half, half))
    if is_odd:
        join(first := result.narrow(axis, 0, 1), values.narrow(axis, -1, 1), out=first)
    return result


def _term_by_term(left: Tensor, right: Tensor) -> Tensor:
    """No wider type could hold the products of float64 numbers, so they are rounded, and added in a fixed order."""
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    result = left.new_zeros(*batch, left.shape[-2], right.shape[-1])
    for piece in pieces(left.shape[-1], 8 * result.numel()):
        terms = left[..., piece, None] * right[..., None, piece, :]
        while terms.shape[-2] > 1:
            terms = folded(torch.add, terms, -2)
        result.add_(terms.squeeze(-2))
    return result
