"""Arithmetic on single elements that kernels fuse or rewrite, spelled out in steps that IEEE 754 fixes."""

import math
from typing import Any

import torch
from torch import Tensor

from toolkit.arithmetic.portable.table import Takes, kernel, natively

aten = torch.ops.aten


@kernel("add", Takes.HALVES)
def add(first: Tensor, second: Tensor, *, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else first + second * alpha


@kernel("sub", Takes.HALVES)
def subtract(first: Tensor, second: Tensor, *, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else first - second * alpha


@kernel("rsub", Takes.HALVES)
def subtract_from(first: Tensor, second: Tensor, *, alpha: float = 1) -> Tensor:
    return torch.sub(second, first, alpha=alpha)


@kernel("div", Takes.ANYTHING)
def divide(first: Tensor, second: Tensor, *, rounding_mode: str | None = None) -> Any:
    """A GPU would multiply by the reciprocal of a number that lies on the host."""
    if first.is_cpu or not second.is_cpu or second.dim():
        return NotImplemented
    divisor = torch.full((), second.item(), dtype=second.dtype, device=first.device)
    if first.dtype in (torch.float16, torch.bfloat16):  # the CPU does not round the divisor to 16 bits
        return torch.div(first.float(), divisor, rounding_mode=rounding_mode).to(first.dtype)
    return torch.div(first, divisor, rounding_mode=rounding_mode)


@kernel("floor_divide", Takes.HALVES)
def floor_divide(first: Tensor, second: Tensor) -> Tensor:
    return torch.div(first, second, rounding_mode="floor")


@kernel("abs", Takes.HALVES)
def absolute(values: Tensor) -> Any:
    """It is in the table only so that complex numbers are refused."""
    return NotImplemented


@kernel("ldexp")
def times_power_of_two(values: Tensor, exponents: Tensor) -> Tensor:
    return values * exponents.to(values.dtype).exp2()


@kernel("lerp", Takes.HALVES)
def interpolate(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """From the nearer end, so that both ends are met exactly."""
    span = end - start
    if isinstance(weight, Tensor):
        return torch.where(weight < 0.5, start + span * weight, end - span * (1 - weight))
    return span.mul_(weight).add_(start) if weight < 0.5 else span.mul_(weight - 1).add_(end)


@kernel("addcmul", Takes.HALVES)
def add_product(values: Tensor, first: Tensor, second: Tensor, *, value: float = 1) -> Tensor:
    return values + scaled(first * second, value)


@kernel("addcdiv", Takes.HALVES)
def add_quotient(values: Tensor, first: Tensor, second: Tensor, *, value: float = 1) -> Tensor:
    return values + scaled(first / second, value)


def scaled(fresh: Tensor, factor: float) -> Tensor:
    return fresh if factor == 1 else fresh.mul_(factor)


@kernel("relu", Takes.HALVES)
def rectify(values: Tensor) -> Tensor:
    return torch.threshold(values, 0, 0)


def without_negative_zeros(operation: Any) -> Any:
    """Which of 0 and -0 is the larger depends on the processor. Adding 0 makes both 0."""

    @natively
    def function(*args: Any, **kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        for each in result if isinstance(result, tuple) else [result]:
            if each.is_floating_point():
                each.add_(0.0)
        return result

    return function


for _name in ("clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum", "fmax", "fmin", "softshrink"):
    kernel(_name, Takes.HALVES)(without_negative_zeros(getattr(aten, _name)))


@kernel("arange", Takes.OUTPUT)
def count(out: Tensor, start: float, end: float, step: float = 1) -> Any:
    if not out.is_floating_point() or not step or not 0 <= (length := (end - start) / step) < math.inf:
        return NotImplemented  # whole numbers, or an error
    return _positions(math.ceil(length), out).mul_(step).add_(start)


@kernel("linspace", Takes.OUTPUT)
def evenly_spaced(out: Tensor, start: float, end: float, steps: int) -> Tensor:
    values = _positions(steps, out).mul_((end - start) / max(steps - 1, 1)).add_(start)
    values[1:][-1:] = end
    return values


@kernel("logspace", Takes.OUTPUT)
def evenly_spaced_powers(out: Tensor, start: float, end: float, steps: int, base: float = 10.0) -> Tensor:
    return torch.pow(base, evenly_spaced(out, start, end, steps))


def _positions(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device).double()
