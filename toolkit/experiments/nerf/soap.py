"""SOAP (Vyas et al. 2024): Adam, run in the basis in which a matrix's gradients are uncorrelated.

An encoding's features, and a narrow network's, are strongly correlated, which Adam by itself cannot undo.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Soap(Optimizer):
    """The basis is renewed every `renew_every` steps. A vector gets plain Adam."""

    def __init__(
        self, parameters: Iterable[Any], lr: float, betas: tuple[float, float] = (0.9, 0.99), renew_every: int = 20
    ) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "renew_every": renew_every, "eps": 1e-10})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_one(parameter, parameter.grad, group)

    def _step_one(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (first, second) = self.state[parameter], group["betas"]
        if not state:
            state |= _initial_state(parameter)
        steps = state["steps"] = state["steps"] + 1
        mean, square = state["mean"].lerp_(gradient, 1 - first), state["square"]
        if is_matrix := parameter.dim() == 2:
            state["row_covariance"].addmm_(gradient, gradient.T, beta=second)
            state["column_covariance"].addmm_(gradient.T, gradient, beta=second)
            if (steps - 1) % group["renew_every"] == 0:
                _renew_basis(state, "row", 0)
                _renew_basis(state, "column", 1)
            rows, columns = state["row_basis"], state["column_basis"]
            gradient, mean, square = rows.T @ gradient @ columns, rows.T @ mean @ columns, state["square"]
        square.lerp_(gradient.square(), 1 - second)
        # Running products, since the last bit of Python's power depends on the platform.
        state["decays"] = state["decays"][0] * first, state["decays"][1] * second
        direction = mean / (square / (1 - state["decays"][1])).sqrt_().add_(group["eps"])
        if is_matrix:
            direction = rows @ direction @ columns.T
        parameter.sub_(direction, alpha=group["lr"] / (1 - state["decays"][0]))


def _initial_state(parameter: Tensor) -> dict[str, Any]:
    state = {"steps": 0, "decays": (1.0, 1.0), "mean": torch.zeros_like(parameter)}
    state["square"] = torch.zeros_like(parameter)
    if parameter.dim() == 2:
        for side, size in zip(("row", "column"), parameter.shape, strict=True):
            state[f"{side}_covariance"] = parameter.new_zeros(size, size)
            state[f"{side}_basis"] = torch.eye(size, dtype=parameter.dtype, device=parameter.device)
    return state


def _renew_basis(state: dict[str, Any], side: str, dimension: int) -> None:
    """One round of power iteration, with the strongest directions first. Adam's squares follow their directions."""
    covariance, basis = state[f"{side}_covariance"], state[f"{side}_basis"]
    # Scaled, and never zero: the warp's hidden layers begin without any gradient.
    tiny = torch.finfo(covariance.dtype).tiny
    pulled = (covariance / covariance.trace().clamp(min=tiny)) @ basis + 1e-7 * basis
    order = (basis * pulled).sum(dim=0).argsort(descending=True, stable=True)
    state["square"] = state["square"].index_select(dimension, order)
    state[f"{side}_basis"] = torch.linalg.qr(pulled.index_select(1, order)).Q.contiguous()
