"""Functions such as exp, correctly rounded. There is one such value, so every processor must give it.

A float64 library is a few units of its last place off, which decides the float32 for all but about one input in
ten million. mpmath decides those, and the values of float64 functions that have no series here.
"""

import logging
import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.arithmetic.kernels.sums import wide
from toolkit.arithmetic.portable.series import SERIES
from toolkit.arithmetic.portable.table import Takes, kernel, natively, refuse

# It takes mpmath's context, and the arguments.
Slow = Callable[..., Any]

# 32 units of a float64's last place or more. CUDA's erfc, the worst that is used here, may be 5 off.
_DOUBT = 2.0**-47
_MANY_SLOW_VALUES = 100_000


def correctly_rounded(fast: Callable[..., Tensor], slow: Slow, is_accurate: bool = True) -> Callable[..., Tensor]:
    """`fast` may change its first argument. Unless it `is_accurate`, it decides only what is not a finite number."""

    @natively
    def function(*inputs: Tensor) -> Tensor:
        double = fast(inputs[0].to(torch.float64, copy=True), *(each.double() for each in inputs[1:]))
        if is_accurate and inputs[0].dtype == torch.float32:
            result, outer = double.mul_(1 - _DOUBT).float(), double.mul_(1 + 2 * _DOUBT).float()
            apart = outer.view(torch.int32).bitwise_xor_(result.view(torch.int32))
            if not apart.numel() or not apart.amax():
                return result
            in_doubt = (apart != 0) & ~result.isnan()
        else:
            result, in_doubt = double.to(inputs[0].dtype), double.isfinite() & (double != 0)
            for each in inputs:
                in_doubt &= each.isfinite()
        points = list(zip(*(each.expand_as(result)[in_doubt].tolist() for each in inputs), strict=True))
        if len(points) > _MANY_SLOW_VALUES:
            _say_the_cost()
        decided = [_slowly(slow, result.dtype == torch.float32, *point) for point in points]
        return result.masked_scatter_(in_doubt, result.new_tensor(decided))

    return function


@lru_cache(4096)
def _slowly(slow: Slow, is_single: bool, *point: float) -> float:
    context = _context()
    value = slow(context, *map(context.mpf, point))
    # The last place of the result, which stops shrinking among the denormal numbers.
    bits, least = (24, -149) if is_single else (53, -1074)
    place = max(context.frexp(value)[1] - bits, least)
    return float(context.ldexp(context.nint(context.ldexp(value, -place)), place)) or float(context.sign(value)) * 0.0


@cache
def _context() -> Any:
    import mpmath  # slow to import, and rarely needed

    context = mpmath.mp.clone()
    context.prec = 160
    return context


@cache
def _say_the_cost() -> None:
    logging.getLogger("toolkit").warning(
        "With arithmetic=portable, lgamma, digamma and erfinv are worked out one value at a time, and so are a float64 "
        "tensor's functions other than exp, log, sin, cos and sqrt. That is slow for a large tensor."
    )


def _with_series(name: str, rounded: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    if values.dtype != torch.float64:
        return rounded(values)
    series, low, high = SERIES[name]
    is_beyond = ~((values > low) & (values < high))
    return series(values.masked_fill(is_beyond, 1)).masked_scatter_(is_beyond, rounded(values[is_beyond]))


def _named(name: str) -> Slow:
    return lambda context, *point: getattr(context, name)(*point)


_SAME_NAME = "exp expm1 log log1p log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid"
_FUNCTIONS = {name: correctly_rounded(getattr(Tensor, f"{name}_"), _named(name)) for name in _SAME_NAME.split()} | {
    "exp2": correctly_rounded(Tensor.exp2_, lambda context, x: context.power(2, x)),
    "log2": correctly_rounded(Tensor.log2_, lambda context, x: context.log(x, 2)),
    # Near their zeros, libraries give these with few correct digits.
    "lgamma": correctly_rounded(Tensor.lgamma_, lambda context, x: context.loggamma(x).real, is_accurate=False),
    "digamma": correctly_rounded(Tensor.digamma_, _named("digamma"), is_accurate=False),
    "erfinv": correctly_rounded(Tensor.erfinv_, _named("erfinv"), is_accurate=False),
}
for _name, _function in _FUNCTIONS.items():
    kernel(_name, Takes.NUMBERS)(partial(_with_series, _name, _function) if _name in SERIES else _function)

softplus = correctly_rounded(lambda x: x.exp_().log1p_(), lambda context, x: context.log1p(context.exp(x)))
_power = correctly_rounded(torch.pow, _named("power"))
# mpmath has no -0, by which the result's sign goes.
_angle = correctly_rounded(lambda y, x: torch.atan2(y.abs_(), x), lambda context, y, x: context.atan2(abs(y), x))
_trigamma = correctly_rounded(partial(torch.polygamma, 1), lambda context, x: context.psi(1, x), is_accurate=False)
_hypotenuse = correctly_rounded(torch.hypot, _named("hypot"))


@kernel("sqrt", Takes.NUMBERS)
@natively
def square_root(values: Tensor) -> Tensor:
    """numpy's is the processor's own, which IEEE 754 fixes. torch's may be MKL's, which is not correctly rounded."""
    if not values.is_cpu and values.dtype == torch.float32:
        return values.double().sqrt_().float()  # no root of a float32 lies near enough to a tie for that to matter
    result = torch.empty_like(on_host := values.detach().cpu())
    with np.errstate(invalid="ignore"):
        np.sqrt(on_host.numpy(), out=result.numpy())
    return result.to(values.device)


@kernel("rsqrt", Takes.NUMBERS)
def reciprocal_root(values: Tensor) -> Tensor:
    return square_root(values).reciprocal_()


@kernel("pow", Takes.HALVES)
def power(base: Tensor | float, exponent: Tensor | float) -> Tensor:
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor) and abs(exponent) in (0.5, 1, 2, 3):
        size = abs(exponent)
        result = base.sqrt() if size == 0.5 else base.clone() if size == 1 else base * base
        result = result.mul_(base) if size == 3 else result
        return result if exponent > 0 else result.reciprocal_()
    return _power(*_alike(base, exponent))


@kernel("pow.Scalar pow.Scalar_out", Takes.ANYTHING)
def power_of_a_number(base: float, exponents: Tensor) -> Tensor:
    """torch's own would hand `power` a number that lies on the GPU, which it cannot pass to Python."""
    dtype = torch.result_type(base, exponents)
    exponents = exponents.to(wide(dtype))
    return torch.pow(exponents.new_full((), base), exponents).to(dtype)


@kernel("atan2", Takes.NUMBERS)
def angle(y: Tensor, x: Tensor) -> Tensor:
    y, x = _alike(y, x)
    return _angle(y, x).copysign_(y)


@kernel("hypot")
def hypotenuse(first: Tensor, second: Tensor) -> Tensor:
    return _hypotenuse(*_alike(first, second))


@kernel("logaddexp")
def log_of_summed_exps(first: Tensor, second: Tensor) -> Tensor:
    larger = torch.maximum(first, second)
    return torch.where(larger.isinf(), larger, larger + softplus(-(first - second).abs()))


@kernel("xlogy", Takes.NUMBERS)
def times_log(factor: Tensor, values: Tensor) -> Tensor:
    factor, values = _alike(factor, values)
    return (factor * values.log()).masked_fill_((factor == 0) & ~values.isnan(), 0)


@kernel("special_xlog1py", Takes.NUMBERS)
def times_log1p(factor: Tensor, values: Tensor) -> Tensor:
    factor, values = _alike(factor, values)
    return (factor * values.log1p()).masked_fill_((factor == 0) & ~values.isnan(), 0)


@kernel("special_entr", Takes.NUMBERS)
def entropy(values: Tensor) -> Tensor:
    return times_log(-values, values).masked_fill_(values < 0, -math.inf)


@kernel("sinc", Takes.NUMBERS)
def sine_over_angle(values: Tensor) -> Tensor:
    angles = values * math.pi
    return angles.sin().div_(angles).masked_fill_(values == 0, 1)


@kernel("polygamma", Takes.ANYTHING)
def derivative_of_digamma(order: int, values: Tensor) -> Tensor:
    """The gradient of a Beta or Dirichlet distribution's entropy needs the first."""
    if order != 1 or values.dtype not in (torch.float32, torch.float64) or (values <= 0).any():
        refuse("A polygamma other than the first of positive float32 or float64 numbers")
    return _trigamma(values)


@kernel("logit", Takes.NUMBERS)
def logit(values: Tensor, eps: float | None = None) -> Tensor:
    values = values if eps is None else values.clamp(eps, 1 - eps)
    return (values / (1 - values)).log()


@kernel("logit_backward")
def logit_backward(grad: Tensor, values: Tensor, eps: float | None = None) -> Tensor:
    is_outside = (values < (eps or 0)) | (values > 1 - (eps or 0))
    return (grad / (values * (1 - values))).masked_fill_(is_outside, torch.nan if eps is None else 0)


def _alike(first: Tensor | float, second: Tensor | float) -> list[Tensor]:
    """Both as tensors of the result's dtype, on its device."""
    dtype = torch.result_type(first, second)
    devices = [each.device for each in (first, second) if isinstance(each, Tensor)]
    device = max(devices, key=lambda each: each.type != "cpu")
    return [torch.as_tensor(each, dtype=dtype, device=device) for each in (first, second)]
