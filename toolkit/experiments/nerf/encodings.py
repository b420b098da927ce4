"""Sines and cosines of doubling frequency, which let an MLP fit fine detail."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from toolkit.experiments.nerf.cones import Gaussians
from toolkit.experiments.nerf.constants import constant

# A float32 has 24 bits, so shorter waves would encode only rounding error.
MOST_OCTAVES = 24
Octaves = Annotated[int, Field(ge=0, le=MOST_OCTAVES)]
SomeOctaves = Annotated[int, Field(ge=1, le=MOST_OCTAVES)]


def positional(values: Tensor, octaves: int) -> Tensor:
    """The values themselves, then their sines and their cosines."""
    phases = _by_powers(values, 2, octaves)
    return torch.cat([values, phases.sin(), phases.cos()], dim=-1)


def positional_width(dimensions: int, octaves: int) -> int:
    return dimensions * (1 + 2 * octaves)


def integrated(gaussians: Gaussians, octaves: int) -> Tensor:
    """The expected sines and cosines over each Gaussian: waves shorter than a frustum fade out."""
    phases = _by_powers(gaussians.means, 2, octaves)
    # The floor keeps faded waves out of the denormal range, where CPUs are many times slower.
    fade = (-0.5 * _by_powers(gaussians.variances, 4, octaves)).clamp(min=-30).exp()
    return torch.cat([phases.sin() * fade, phases.cos() * fade], dim=-1)


def integrated_width(octaves: int) -> int:
    return 6 * octaves


def _by_powers(values: Tensor, base: int, count: int) -> Tensor:
    """`values * base**k` for each k below `count`, joined along the last axis."""
    return (values.unsqueeze(-2) * _powers(base, count, values.dtype, values.device)).flatten(-2)


@constant
def _powers(base: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.pow(base, torch.arange(count, device=device)).to(dtype)[:, None]
