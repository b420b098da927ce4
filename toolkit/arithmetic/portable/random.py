"""Random numbers, by whole-number arithmetic on a counter. Each tensor takes one key from the CPU's generator."""

import math
from statistics import NormalDist
from typing import Any

import torch
from torch import Generator, Tensor

from toolkit.arithmetic.portable.table import Takes, kernel, natively, refuse

# SplitMix64 (Steele, Lea and Flood, 2014), as signed numbers: the counter's step, and each round's shift and factor.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_LARGEST = 2**63 - 1


@natively
def words(count: int, device: torch.device, generator: Generator | None) -> Tensor:
    """Each has 64 random bits."""
    if generator is not None and generator.device.type != "cpu":
        refuse(f"A generator on {generator.device.type}", "Make it on the CPU, where it serves tensors of any device")
    key = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item()
    mixed = torch.arange(count, device=device).mul_(_STEP).add_(key)
    for shift, factor in _ROUNDS:
        mixed.bitwise_xor_((mixed >> shift).bitwise_and_(2 ** (64 - shift) - 1))
        mixed = mixed.mul_(factor) if factor != 1 else mixed
    return mixed


def _bits(like: Tensor, bits: int, generator: Generator | None) -> Tensor:
    """Whole numbers below 2 ** bits, in the shape of `like`."""
    count = like.numel()
    drawn = words(count if bits > 31 else (count + 1) // 2, like.device, generator)
    return (drawn if bits > 31 else drawn.view(torch.int32)[:count]).bitwise_and_(2**bits - 1).view(like.shape)


def _unit(like: Tensor, generator: Generator | None) -> Tensor:
    """From 0 up to 1, with as many bits as `like` holds."""
    bits = 1 - round(math.log2(torch.finfo(like.dtype).eps))
    return _bits(like, bits, generator).to(torch.promote_types(like.dtype, torch.float32)).mul_(2.0**-bits)


def _open_unit(like: Tensor, generator: Generator | None) -> Tensor:
    """float32 numbers between 0 and 1, and never either. Functions of float64 ones would be slow."""
    return _bits(like, 23, generator).float().add_(0.5).mul_(2.0**-23)


def _standard_normal(like: Tensor, generator: Generator | None) -> Tensor:
    """By Box and Muller."""
    first, second = _open_unit(like.new_empty(2, (like.numel() + 1) // 2), generator)
    radii, angles = first.log().mul_(-2).sqrt(), second.mul_(math.tau)
    return torch.cat([angles.cos().mul_(radii), angles.sin().mul_(radii)])[: like.numel()].view(like.shape)


def _real(like: Tensor) -> Tensor:
    if not like.is_floating_point():
        refuse(f"This random draw in {like.dtype}", "Use float32")
    return like


@kernel("uniform_", Takes.ANYTHING)
def uniform(like: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    drawn = _unit(_real(like), generator)
    return drawn if (low, high) == (0, 1) else drawn.mul_(high - low).add_(low)


@kernel("normal_", Takes.ANYTHING)
def normal_like(like: Tensor, mean: Any = 0.0, std: Any = 1.0, *, generator: Generator | None = None) -> Tensor:
    drawn = _standard_normal(_real(like), generator)
    return drawn.to(torch.promote_types(like.dtype, torch.float32)).mul_(std).add_(mean)


@kernel("normal", Takes.ANYTHING)
def normal(mean: Tensor | float, std: Tensor | float = 1.0, *, generator: Generator | None = None) -> Tensor:
    like = torch.add(mean, std)
    return normal_like(like, mean, std, generator=generator).to(like.dtype)


@torch.no_grad()
def truncated_normal(
    target: Tensor, mean: float, std: float, low: float, high: float, generator: Generator | None = None
) -> Tensor:
    """What falls outside is drawn again. Where that would take long, the distribution's inverse is used."""
    if target.is_meta:
        return target
    if not low < high:
        raise ValueError(f"trunc_normal_ needs a below b, but got {low} and {high}")
    below, within = (NormalDist(mean, std).cdf(each) for each in (low, high))
    if within - below < 0.05:
        ends = [(each - mean) / (std * math.sqrt(2)) for each in (low, high)]
        places = [torch.tensor(each, dtype=torch.float64, device="cpu").erf() for each in ends]
        drawn = uniform(target.double(), *map(float, places), generator=generator).erfinv()
        return target.copy_(drawn.mul_(std * math.sqrt(2)).add_(mean).clamp(low, high))
    values = normal_like(target, mean, std, generator=generator).view(-1)
    while len(outside := ((values < low) | (values > high)).nonzero().squeeze(1)):
        values[outside] = normal_like(values[outside], mean, std, generator=generator)
    return target.copy_(values.view(target.shape))


@kernel("bernoulli_", Takes.ANYTHING)
def bernoulli_like(like: Tensor, chance: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    if not torch.as_tensor((chance >= 0) & (chance <= 1), device="cpu").all():
        raise RuntimeError("bernoulli takes probabilities, but some are not between 0 and 1")
    bound = chance.to(like.device).float() * 2**24 if isinstance(chance, Tensor) else math.ceil(chance * 2**24)
    return _bits(like, 24, generator) < bound


@kernel("bernoulli", Takes.ANYTHING)
def bernoulli(chances: Tensor, *, generator: Generator | None = None) -> Tensor:
    return bernoulli_like(chances, chances, generator=generator)


@kernel("exponential_", Takes.ANYTHING)
def exponential(like: Tensor, rate: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    return _open_unit(_real(like), generator).log().div_(-rate)


@kernel("log_normal_", Takes.ANYTHING)
def log_normal(like: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    return _standard_normal(_real(like), generator).mul_(std).add_(mean).exp()


@kernel("cauchy_", Takes.ANYTHING)
def cauchy(like: Tensor, median: float = 0.0, scale: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    return _open_unit(_real(like), generator).sub_(0.5).mul_(math.pi).tan().mul_(scale).add_(median)


@kernel("geometric_", Takes.ANYTHING)
def geometric(like: Tensor, chance: float, *, generator: Generator | None = None) -> Tensor:
    drawn = _open_unit(like, generator)
    return drawn.log().div_(drawn.new_full((), -chance).log1p()).ceil_()


@kernel("_standard_gamma")
def gamma(shapes: Tensor, generator: Generator | None = None) -> Tensor:
    """By Marsaglia and Tsang (2000). A shape below 1 is raised by 1, and the draw is then scaled down."""
    wanted = shapes.float().flatten()
    peaks = torch.where(wanted < 1, wanted + 1, wanted) - 1 / 3
    result, waiting = torch.empty_like(wanted), torch.arange(len(wanted), device=shapes.device)
    while len(waiting):
        peak = peaks[waiting]
        x = _standard_normal(peak, generator)
        cube = (1 + x / (9 * peak).sqrt()) ** 3
        result[waiting] = peak * cube
        is_rejected = (cube <= 0) | (_open_unit(peak, generator).log() >= x * x / 2 + peak * (1 - cube + cube.log()))
        waiting = waiting[is_rejected]
    result = torch.where(wanted < 1, result * _open_unit(wanted, generator).pow(1 / wanted), result)
    return result.clamp(min=torch.finfo(torch.float32).tiny).view(shapes.shape).to(shapes.dtype)


@kernel("_sample_dirichlet")
def dirichlet(shapes: Tensor, generator: Generator | None = None) -> Tensor:
    drawn, limits = gamma(shapes, generator), torch.finfo(shapes.dtype)
    return (drawn / drawn.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)


@kernel("random_", Takes.ANYTHING)
def whole_numbers(like: Tensor, *bounds: Any, generator: Generator | None = None) -> Tensor:
    low, end = bounds if len(bounds) == 2 else (0, bounds[0] if bounds else None)
    end = _largest_whole(like.dtype) + 1 if end is None else end
    if not low < end:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={end}")
    if end - low > 2**63:
        return words(like.numel(), like.device, generator).view(like.shape).clamp_(low, end - 1)
    drawn = _bits(like, 63, generator)
    return (drawn.remainder_(end - low) if end - low <= _LARGEST else drawn).add_(low)


def _largest_whole(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps)
    return 1 if dtype == torch.bool else torch.iinfo(dtype).max


@kernel("randperm", Takes.OUTPUT)
def permutation(out: Tensor, count: int, *, generator: Generator | None = None) -> Tensor:
    return words(count, out.device, generator).argsort()


@kernel("multinomial", Takes.ANYTHING)
def choose(weights: Tensor, count: int, replacement: bool = False, *, generator: Generator | None = None) -> Tensor:
    tops = weights.amax(-1, keepdim=True).double()
    if not ((weights >= 0).all() & tops.isfinite().all() & (tops > 0).all()):
        raise RuntimeError("multinomial takes finite weights from 0 up, of which some must be more than 0")
    if count > 1 and not replacement:
        return (weights.double() / exponential(weights, generator=generator)).topk(count).indices
    # As whole numbers, the running sums are exact, and a weight of 0 is never chosen.
    ends = (weights.double() / tops).mul_(2.0 ** (46 - weights.shape[-1].bit_length())).ceil_().long().cumsum(-1)
    drawn = _bits(ends.new_empty(*ends.shape[:-1], count), 63, generator).remainder_(ends[..., -1:])
    return torch.searchsorted(ends.contiguous(), drawn, right=True)
