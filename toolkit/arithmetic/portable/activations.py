"""Activations and softmax, with their gradients. The formulas are our own, since torch's change between releases."""

import math

import torch
from torch import Tensor

from toolkit.arithmetic.portable import functions
from toolkit.arithmetic.portable.sums import total
from toolkit.arithmetic.portable.table import kernel

_ROOT_OF_HALF, _PEAK_DENSITY = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)
# GELU's approximation by tanh is x times the sigmoid of x * (_LINEAR + _CUBIC * x * x).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@kernel("sigmoid_backward")
def sigmoid_backward(grad: Tensor, outputs: Tensor) -> Tensor:
    return grad * (1 - outputs).mul_(outputs)


@kernel("tanh_backward")
def tanh_backward(grad: Tensor, outputs: Tensor) -> Tensor:
    return grad * (1 - outputs * outputs)


@kernel("gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return _gelu_gate(x, approximate).mul_(x)


@kernel("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (x * x).mul_(3 * _CUBIC).add_(_LINEAR).mul_(gate).mul_(1 - gate)
    else:
        slope = (x * x).mul_(-0.5).exp().mul_(_PEAK_DENSITY)
    return slope.mul_(x).add_(gate).mul_(grad)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return (x * x).mul_(_CUBIC).add_(_LINEAR).mul_(x).sigmoid()
    return (x * _ROOT_OF_HALF).erf().add_(1).mul_(0.5)


@kernel("silu")
def silu(x: Tensor) -> Tensor:
    return x.sigmoid().mul_(x)


@kernel("silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return (1 - gate).mul_(x).add_(1).mul_(gate).mul_(grad)


@kernel("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    steep = x * beta
    return torch.where(steep > threshold, x, functions.softplus(steep).div_(beta))


@kernel("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    steep = x * beta
    return steep.sigmoid().masked_fill_(steep > threshold, 1).mul_(grad)


@kernel("mish")
def mish(x: Tensor) -> Tensor:
    return softplus(x).tanh().mul_(x)


@kernel("mish_backward")
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = softplus(x).tanh()
    return (1 - gate * gate).mul_(x).mul_(x.sigmoid()).add_(gate).mul_(grad)


@kernel("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1().mul_(alpha * scale))


@kernel("elu_backward")
def elu_backward(grad: Tensor, alpha: float, scale: float, input_scale: float, is_output: bool, x: Tensor) -> Tensor:
    below = x + alpha * scale if is_output else (x * input_scale).exp().mul_(alpha * scale)
    return below.mul_(input_scale).masked_fill_(x > 0, scale).mul_(grad)


@kernel("hardsigmoid")
def hard_sigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6).div_(6)


@kernel("hardsigmoid_backward")
def hard_sigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad / 6).masked_fill_(x.abs() >= 3, 0)


@kernel("hardswish")
def hard_swish(x: Tensor) -> Tensor:
    return hard_sigmoid(x).mul_(x)


@kernel("hardswish_backward")
def hard_swish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (x / 3).add_(0.5).masked_fill_(x <= -3, 0).masked_fill_(x >= 3, 1).mul_(grad)


@kernel("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.clamp(max=0) - functions.softplus(-x.abs()), x.new_empty(0)


@kernel("log_sigmoid_backward")
def log_sigmoid_backward(grad: Tensor, x: Tensor, unused: Tensor) -> Tensor:
    return (-x).sigmoid().mul_(grad)


@kernel("glu")
def gated(x: Tensor, axis: int = -1) -> Tensor:
    values, gates = x.chunk(2, axis)
    return values * gates.sigmoid()


@kernel("glu_backward")
def gated_backward(grad: Tensor, x: Tensor, axis: int) -> Tensor:
    values, gates = x.chunk(2, axis)
    gates = gates.sigmoid()
    return torch.cat([grad * gates, sigmoid_backward(grad * values, gates)], axis)


@kernel("_softmax")
def softmax(x: Tensor, axis: int, widens: bool = False) -> Tensor:
    powers = _below_the_top(x, axis).exp()
    return powers.div_(total(powers, axis, keepdim=True))


@kernel("_safe_softmax")
def softmax_or_zeros(x: Tensor, axis: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros where everything is masked."""
    x = x.to(dtype or x.dtype)
    if not x.numel():
        return x.clone()
    powers = (x.contiguous() - x.amax(axis, keepdim=True).nan_to_num_(neginf=0)).exp()
    return powers.div_(total(powers, axis, keepdim=True).clamp(min=1))


@kernel("_log_softmax")
def log_softmax(x: Tensor, axis: int, widens: bool = False) -> Tensor:
    lowered = _below_the_top(x, axis)
    return lowered.sub_(total(lowered.exp(), axis, keepdim=True).log())


def _below_the_top(x: Tensor, axis: int) -> Tensor:
    return x.contiguous() - x.amax(axis, keepdim=True) if x.numel() else x.clone()


@kernel("_softmax_backward_data")
def softmax_backward(grad: Tensor, outputs: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return (grad.contiguous() - total(grad * outputs, axis, keepdim=True)).mul_(outputs)


@kernel("_log_softmax_backward_data")
def log_softmax_backward(grad: Tensor, outputs: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return outputs.exp().mul_(-total(grad, axis, keepdim=True)).add_(grad)
