"""torch's products of matrices and vectors."""

from typing import Any

import torch
from torch import Tensor

from toolkit.arithmetic.portable.elementary import scaled
from toolkit.arithmetic.portable.grids import matrix_product
from toolkit.arithmetic.portable.table import Takes, kernel, natively


@kernel("mm bmm", Takes.HALVES)
@natively
def multiply(left: Tensor, right: Tensor) -> Tensor:
    if not _fit(left, right):
        return torch.mm(left, right) if left.dim() < 3 else torch.bmm(left, right)  # an error, or zeros
    # Whether a sum of nothing but -0 is 0 depends on the kernel. Adding 0 makes it so.
    return matrix_product(left, right).to(left.dtype).add_(0.0)


def _fit(left: Tensor, right: Tensor) -> bool:
    is_alike = left.dtype == right.dtype and left.dim() == right.dim() > 1 and left.shape[:-2] == right.shape[:-2]
    return is_alike and left.shape[-1] == right.shape[-2] and left.numel() > 0 < right.numel()


@kernel("addmm baddbmm", Takes.HALVES)
def add_product(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return _added(bias, multiply(left, right), **factors)


@kernel("addbmm", Takes.HALVES)
def add_summed_products(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return _added(bias, multiply(left, right).sum(0), **factors)


@kernel("addmv", Takes.HALVES)
def add_vector_product(bias: Tensor, matrix: Tensor, vector: Tensor, **factors: Any) -> Tensor:
    return _added(bias, multiply(matrix, vector[:, None]).squeeze(1), **factors)


@kernel("addr", Takes.HALVES)
def add_outer_product(bias: Tensor, column: Tensor, row: Tensor, **factors: Any) -> Tensor:
    return _added(bias, torch.outer(column, row), **factors)


def _added(bias: Tensor, product: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """As in torch, a `beta` of 0 ignores even a NaN in the bias."""
    return scaled(product, alpha).add_(bias, alpha=beta) if beta else scaled(product, alpha)


@kernel("dot vdot", Takes.HALVES)
def inner_product(first: Tensor, second: Tensor) -> Any:
    return (first * second).sum() if first.dim() == 1 and first.shape == second.shape else NotImplemented


@kernel("linalg_cross")
def cross_product(first: Tensor, second: Tensor, *, dim: int = -1) -> Tensor:
    (a, b, c), (x, y, z) = first.unbind(dim), second.unbind(dim)
    return torch.stack([b * z - c * y, c * x - a * z, a * y - b * x], dim)
