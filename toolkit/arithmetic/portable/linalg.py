"""Linear algebra for small matrices, such as cameras' and covariances, one row or column at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from toolkit.arithmetic.portable.table import Takes, kernel, refuse

# Of the exponential's series. At a norm of 1/2, the next one lies below a float64's last place.
_TERMS = 16


def _eliminated(matrix: Tensor, sides: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By Gauss and Jordan: the solution for `sides`, the pivots, and the sign of the rows' order."""
    size, numbers = matrix.shape[-1], torch.arange(matrix.shape[-1], device=matrix.device)
    if matrix.shape[-2] != size:
        raise RuntimeError(f"The matrix must be square, but has the size {list(matrix.shape)}")
    rows, pivots, sign = torch.cat([matrix, sides], -1), [], matrix.new_ones(matrix.shape[:-2])
    for column in range(size):
        best = rows[..., column:, column].abs().argmax(-1, keepdim=True) + column
        order = torch.where(numbers == column, best, torch.where(numbers == best, column, numbers))
        rows, sign = rows.take_along_dim(order[..., None], -2), torch.where(best[..., 0] == column, sign, -sign)
        pivots.append(pivot := rows[..., column, column])
        row = (rows[..., column, :] / pivot.masked_fill(pivot == 0, 1)[..., None])[..., None, :]
        rows = torch.where((numbers == column)[:, None], row, rows - rows[..., column, None] * row)
    return rows[..., size:], torch.stack(pivots, -1), sign


def _first_failure(failed: Tensor, checks: bool, problem: str) -> Tensor:
    """LAPACK's `info`: the number of the first column that failed, or 0."""
    if checks and failed.any():
        raise torch.linalg.LinAlgError(f"The matrix is {problem}")  # type: ignore[attr-defined]
    return ((failed.int().argmax(-1) + 1) * failed.any(-1)).int()


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device).expand_as(like)


@kernel("linalg_inv_ex")
def inverse(matrix: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    result, pivots, _ = _eliminated(matrix, _identity(matrix))
    return result.contiguous(), _first_failure(pivots == 0, check_errors, "singular")


@kernel("linalg_solve_ex", Takes.GRAPH)
def solve(matrix: Tensor, sides: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    inverted, info = torch.linalg.inv_ex(matrix, check_errors=check_errors)
    if sides.dim() == 1 or sides.shape == matrix.shape[:-1]:
        return (inverted @ sides[..., None]).squeeze(-1), info
    return inverted @ sides if left else sides @ inverted, info


@kernel("linalg_det", Takes.GRAPH)
def determinant(matrix: Tensor) -> Tensor:
    _, pivots, sign = _eliminated(matrix, matrix[..., :0])
    return sign * pivots.prod(-1)


@kernel("linalg_slogdet", Takes.GRAPH)
def signed_log_determinant(matrix: Tensor) -> tuple[Tensor, Tensor]:
    _, pivots, sign = _eliminated(matrix, matrix[..., :0])
    return sign * pivots.sign().prod(-1), pivots.abs().log().sum(-1)


@kernel("linalg_solve_triangular")
def substitute(matrix: Tensor, sides: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return substitute(matrix.mT, sides.mT, upper=not upper, unitriangular=unitriangular).mT
    batch = torch.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
    result = sides.expand(*batch, -1, -1).clone(memory_format=torch.contiguous_format)
    for number in range(matrix.shape[-1])[:: -1 if upper else 1]:
        row, rest = result[..., number, None, :], slice(number) if upper else slice(number + 1, None)
        if not unitriangular:
            row.div_(matrix[..., number, number, None, None])
        result[..., rest, :].sub_(matrix[..., rest, number, None] * row)
    return result


@kernel("linalg_cholesky_ex")
def cholesky(matrix: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factor = (matrix.mT if upper else matrix).clone(memory_format=torch.contiguous_format)
    for number in range(matrix.shape[-1]):
        column = factor[..., number:, number]
        column.div_(column[..., :1].sqrt())
        factor[..., number + 1 :, number + 1 :].sub_(column[..., 1:, None] * column[..., None, 1:])
    info = _first_failure(~(factor.diagonal(0, -2, -1) > 0), check_errors, "not positive-definite")
    return factor.tril().mT if upper else factor.tril(), info


@kernel("cholesky_solve")
def solve_with_factor(sides: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return substitute(lower.mT, substitute(lower, sides, upper=False), upper=True)


@kernel("linalg_qr")
def orthogonalize(matrix: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """By Householder's reflections, with LAPACK's signs."""
    height, width = matrix.shape[-2:]
    upper, mirrors = matrix.clone(memory_format=torch.contiguous_format), []
    for number in range(min(height - 1, width)):
        mirror = upper[..., number:, number, None].clone()
        first = mirror[..., :1, :]
        first.add_(torch.linalg.vector_norm(mirror, dim=-2, keepdim=True).copysign_(first))
        mirrors.append(torch.nn.functional.normalize(mirror, dim=-2, eps=torch.finfo(matrix.dtype).tiny))
        _reflect(upper[..., number:, number:], mirrors[-1])
    kept = height if mode == "complete" else min(height, width)
    if mode == "r":
        return matrix.new_empty(0), upper[..., :kept, :].triu()
    basis = torch.eye(height, kept, dtype=matrix.dtype, device=matrix.device).repeat(*matrix.shape[:-2], 1, 1)
    for number in reversed(range(len(mirrors))):
        _reflect(basis[..., number:, number:], mirrors[number])
    return basis, upper[..., :kept, :].triu()


def _reflect(columns: Tensor, mirror: Tensor) -> None:
    columns.sub_(mirror * (mirror * columns).sum(-2, keepdim=True).mul_(2))


@kernel("linalg_matrix_exp")
def exponential(matrix: Tensor) -> Any:
    """The series of a small part of the matrix, squared until it is the whole's."""
    norm = matrix.abs().sum(-1).max().item() if matrix.numel() else 0.0
    if not math.isfinite(norm):
        refuse("The exponential of a matrix that is not finite")
    squarings = max(math.frexp(norm)[1] + 1, 0)
    part = matrix.double() * 2.0**-squarings
    result = identity = _identity(part)
    for term in range(_TERMS, 0, -1):
        result = identity + part @ result / term
    for _ in range(squarings):
        result = result @ result
    return result.to(matrix.dtype)
