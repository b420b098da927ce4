"""Solve many small systems of equations at once, and differentiate through their roots."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from toolkit.experiments.mipnerf_pose.skeleton import rows_where
from toolkit.experiments.ranges import Count, Positive

DIVERGED_ERROR = 1.0
SMALLEST_DIVISOR = 1e-6

# Maps points [points, 3] to points, each row on its own.
Mapping3D = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class SolverLimits:
    steps: Count
    tolerance: Positive


@torch.no_grad()
def solve(function: Mapping3D, targets: Tensor, starts: Tensor, limits: SolverLimits) -> tuple[Tensor, Tensor]:
    """Broyden's method for `function(x) = targets`: each row's best x, and whether it is within the tolerance.

    Nothing is random or kept between calls, so the bits depend on the arguments alone.
    """
    values, inverses = _linearise(function, starts)
    points, residuals = starts, values - targets
    errors = residuals.norm(dim=-1)
    best_points, best_errors = starts.clone(), errors.clone()
    rows = torch.arange(len(starts), device=starts.device)
    for _ in range(limits.steps):
        going = rows_where((errors >= limits.tolerance) & (errors < DIVERGED_ERROR))
        if not len(going):
            break
        rows, points, residuals, inverses = (
            part.index_select(0, going) for part in (rows, points, residuals, inverses)
        )
        moves = -_times(inverses, residuals)
        points = points + moves
        previous, residuals = residuals, function(points) - targets[rows]
        expected_moves = _times(inverses, residuals - previous)
        corrections = (moves - expected_moves) / _away_from_zero((moves * expected_moves).sum(dim=-1, keepdim=True))
        inverses = inverses + corrections[:, :, None] * _times(inverses.mT, moves)[:, None, :]

        errors = residuals.norm(dim=-1)
        better = rows_where(errors < best_errors[rows])
        best_points.index_copy_(0, rows[better], points[better])
        best_errors.index_copy_(0, rows[better], errors[better])
    return best_points, best_errors < limits.tolerance


def with_implicit_gradient(function: Mapping3D, roots: Tensor) -> Tensor:
    """The same roots, with the derivative by which they move when the parameters of `function` do."""
    if not torch.is_grad_enabled():
        return roots
    _, inverses = _linearise(function, roots)
    values = function(roots)
    return roots - _times(inverses, values - values.detach())


def _linearise(function: Mapping3D, points: Tensor) -> tuple[Tensor, Tensor]:
    """The function's values and the inverses of its Jacobians, as constants."""
    # A backward pass that starts under autocast is rounded too, whatever its forward pass did.
    with torch.enable_grad(), torch.autocast(points.device.type, enabled=False):
        points = points.detach().requires_grad_()
        values = function(points)
        x, y, z = (torch.autograd.grad(values[:, axis].sum(), points, retain_graph=axis < 2)[0] for axis in range(3))
    # Cramer's rule: `inverse` would raise where the function folds space over.
    columns = [torch.linalg.cross(y, z), torch.linalg.cross(z, x), torch.linalg.cross(x, y)]
    determinants = _away_from_zero((x * columns[0]).sum(dim=-1))
    return values.detach(), torch.stack(columns, dim=-1) / determinants[:, None, None]


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    # Not a matmul, which autocast would round.
    return matrices[..., 0] * vectors[:, :1] + matrices[..., 1] * vectors[:, 1:2] + matrices[..., 2] * vectors[:, 2:]


def _away_from_zero(divisors: Tensor) -> Tensor:
    return torch.where(divisors < 0, divisors - SMALLEST_DIVISOR, divisors + SMALLEST_DIVISOR)
