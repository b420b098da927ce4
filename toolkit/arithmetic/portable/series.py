"""exp, log, sin and cos of float64 numbers, by their series. They are within a few units of the last place."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor

_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529")
_LOG_2 = Fraction("0.6931471805599453094172321214581765680755001343602553")


def _parts(constant: Fraction) -> list[float]:
    """They add up to it. The first three have 30 bits, so their products with a count of periods are exact."""
    parts = []
    for place in (30, 60, 90):
        parts.append(part := math.floor(constant * 2**place) / 2**place)
        constant -= Fraction(part)
    return [*parts, float(constant)]


def _reduced(x: Tensor, period: Fraction) -> tuple[Tensor, Tensor]:
    """The nearest count of periods, and what is left of `x`."""
    count = (x * float(1 / period)).round()
    for part in _parts(period):
        x = x - count * part
    return count.long(), x


def _polynomial(x: Tensor, factors: list[float]) -> Tensor:
    result = torch.full_like(x, factors[-1])
    for factor in factors[-2::-1]:
        result.mul_(x).add_(factor)
    return result


def _exp(x: Tensor) -> Tensor:
    count, rest = _reduced(x, _LOG_2)
    power_of_two = ((count + 1023) << 52).view(torch.float64)
    return _polynomial(rest, [1 / math.factorial(n) for n in range(15)]).mul_(power_of_two)


def _log(x: Tensor) -> Tensor:
    # x is 2 ** exponent times a number between the root of 1/2 and that of 2, which is (1 + s) / (1 - s).
    exponent = (x * math.sqrt(2)).view(torch.int64).bitwise_right_shift(52) - 1023
    near_one = (x.view(torch.int64) - (exponent << 52)).view(torch.float64)
    s = (near_one - 1) / (near_one + 1)
    result = _polynomial(s * s, [2 / n for n in range(1, 24, 2)]).mul_(s)
    for part in reversed(_parts(_LOG_2)):
        result.add_(exponent.double() * part)
    return result


def _wave(quarters: int, x: Tensor) -> Tensor:
    """The sine, `quarters` of a period later."""
    count, rest = _reduced(x, _HALF_PI)
    count, square = count + quarters, rest * rest
    cosine, sine = (
        _polynomial(square, [(-1) ** n / math.factorial(2 * n + is_odd) for n in range(10)]) for is_odd in (0, 1)
    )
    return torch.where(count & 1 == 1, cosine, sine.mul_(rest)).mul_(1 - (count & 2))


# Each with the range in which it holds.
SERIES: dict[str, tuple[Callable[[Tensor], Tensor], float, float]] = {
    "exp": (_exp, -700, 700),
    "log": (_log, 1e-300, 1e300),
    "sin": (partial(_wave, 0), -1e6, 1e6),
    "cos": (partial(_wave, 1), -1e6, 1e6),
}
