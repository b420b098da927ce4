"""The optimizers' `fused=True` forms. Their other forms are made of portable operations."""

import math

import torch
from torch import Tensor

from toolkit.arithmetic.portable.table import kernel, refuse


def _adam(
    is_decoupled: bool,
    parameters: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    largest_squares: list[Tensor],
    steps: list[Tensor],
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **loss_scale: Tensor | None,
) -> None:
    _refuse_a_loss_scale(loss_scale)
    for number, step in enumerate(torch.stack(steps).tolist()):
        parameter, mean, square = parameters[number], means[number], squares[number]
        grad = _with_decay(grads[number], parameter, 0 if is_decoupled else weight_decay, maximize)
        if is_decoupled and weight_decay:
            parameter.mul_(1 - float(lr) * weight_decay)
        mean.add_((grad - mean).mul_(1 - beta1))
        square.mul_(beta2).add_((grad * grad).mul_(1 - beta2))
        if amsgrad:
            square = largest_squares[number].copy_(torch.maximum(largest_squares[number], square))
        root = math.sqrt(1 - beta2**step)
        spread = square.sqrt().add_(eps * root)
        parameter.sub_(torch.div(mean, spread, out=spread).mul_(float(lr) * root / (1 - beta1**step)))


kernel("_fused_adam_")(lambda *args, **kwargs: _adam(False, *args, **kwargs))
kernel("_fused_adamw_")(lambda *args, **kwargs: _adam(True, *args, **kwargs))


@kernel("_fused_sgd_")
def descend(
    parameters: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    **loss_scale: Tensor | None,
) -> None:
    _refuse_a_loss_scale(loss_scale)
    for number, parameter in enumerate(parameters):
        grad = _with_decay(grads[number], parameter, weight_decay, maximize)
        if momentum:
            velocity = velocities[number]
            velocity.copy_(grad if is_first_step else velocity * momentum + grad * (1 - dampening))
            grad = grad + velocity * momentum if nesterov else velocity
        parameter.sub_(grad * float(lr))


def _with_decay(grad: Tensor, parameter: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    grad = -grad if maximize else grad
    return grad + parameter * weight_decay if weight_decay else grad


def _refuse_a_loss_scale(loss_scale: dict[str, Tensor | None]) -> None:
    if any(each is not None for each in loss_scale.values()):
        refuse("A fused optimizer under a GradScaler", "Leave the scaler out")
