"""Products of matrices whose sums are exact, and so have no order.

Each row of the left matrix and each column of the right one is rounded to a grid of 22 bits below its largest number.
512 products of such numbers add up within the 53 bits of a float64, so any kernel that only multiplies and adds gives
the same sum. Longer sums are made of such chunks, which are added in order.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from toolkit.arithmetic.kernels.sums import pieces

CHUNK = 512
_EXPONENT_BITS, _LEAST_NORMAL = 0x7F800000, 0x00800000

# Call the functions of this file only within `natively`.


def leading_powers(values: Tensor, axes: Sequence[int] | int) -> Tensor:
    """The power of two at or below the largest magnitude of the float32 `values` along `axes`."""
    exponents = (values.view(torch.int32) & _EXPONENT_BITS).amax(axes, keepdim=True)
    return exponents.clamp_(min=_LEAST_NORMAL).view(torch.float32)


def on_grid(values: Tensor, axes: Sequence[int] | int) -> Tensor:
    """The numbers along `axes` share a grid. They stay float32, and float64 ones stay as they are."""
    if values.dtype == torch.float64:
        return values
    # Between 4 and 8 times the leading power, a float32's last place is the grid's step.
    pivot = leading_powers(values, axes).mul_(6)
    return (values + pivot).sub_(pivot)


def matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """In float64, of matrices or batches of them. Each chunk has its own grids, or many small terms would vanish."""
    if left.shape[-1] <= CHUNK:
        return product_on_grids(on_grid(left, -1), on_grid(right, -2))
    return _in_order(matrix_product, left, right)


def product_on_grids(left: Tensor, right: Tensor) -> Tensor:
    """In float64. Each row of `left` and each column of `right` must lie on one grid, or be float64."""
    if left.dtype == torch.float64:
        return _term_by_term(left, right)
    if left.shape[-1] <= CHUNK:
        return left.double() @ right.double()
    return _in_order(product_on_grids, left, right)


def folded(join: Callable[..., Tensor], values: Tensor, axis: int) -> Tensor:
    """The first half along `axis`, joined with the second."""
    half, is_odd = divmod(values.shape[axis], 2)
    result = join(values.narrow(axis, 0, half), values.narrow(axis, half, half))
    if is_odd:
        join(first := result.narrow(axis, 0, 1), values.narrow(axis, -1, 1), out=first)
    return result


def _in_order(multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    chunks = map(multiply, left.split(CHUNK, -1), right.split(CHUNK, -2))
    result: Tensor = next(chunks)
    for chunk in chunks:
        result.add_(chunk)
    return result


def _term_by_term(left: Tensor, right: Tensor) -> Tensor:
    """No wider type could hold the products of float64 numbers, so they are rounded, and added in a fixed order."""
    result = left.new_zeros(*left.shape[:-1], right.shape[-1])
    for piece in pieces(left.shape[-1], 8 * result.numel()):
        terms = left[..., piece, None] * right[..., None, piece, :]
        while terms.shape[-2] > 1:
            terms = folded(torch.add, terms, -2)
        result.add_(terms.squeeze(-2))
    return result
