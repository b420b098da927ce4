"""Cut cones into frustums, and stand a Gaussian in for each."""

from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.experiments.nerf.cameras import Rays
from toolkit.experiments.nerf.prefix_sums import sums_before

# Added to every interval's weight, so that empty space is still sampled now and then.
WEIGHT_FLOOR = 0.01


class Gaussians(NamedTuple):
    means: Tensor  # [rays, intervals, 3]
    variances: Tensor  # [rays, intervals, 3], along the world's axes

    def take(self, rows: Tensor) -> "Gaussians":
        """A flat list of the samples at `rows`, which count through one ray after another."""
        return Gaussians(*(part.reshape(-1, 3)[rows] for part in self))


def even_edges(rays: Rays, intervals: int, *, jitter: bool) -> Tensor:
    """Depths [rays, intervals + 1] from near to far. Jitter redraws each between the midpoints to its neighbours."""
    fractions = torch.linspace(0, 1, intervals + 1, dtype=rays.near.dtype, device=rays.near.device)
    edges = torch.lerp(rays.near, rays.far, fractions)
    if not jitter:
        return edges
    middles = (edges[:, :-1] + edges[:, 1:]) / 2
    lowest = torch.cat([edges[:, :1], middles], dim=-1)
    highest = torch.cat([middles, edges[:, -1:]], dim=-1)
    return torch.lerp(lowest, highest, torch.rand_like(edges))


@torch.no_grad()
def resample_edges(edges: Tensor, weights: Tensor, *, jitter: bool) -> Tensor:
    """As many new edges, dense where `weights` [rays, intervals] found a surface."""
    padded = torch.cat([weights[:, :1], weights, weights[:, -1:]], dim=-1)
    peaks = torch.maximum(padded[:, :-1], padded[:, 1:])
    blurred = (peaks[:, :-1] + peaks[:, 1:]) / 2 + WEIGHT_FLOOR
    mass = blurred / blurred.sum(dim=-1, keepdim=True)
    mass_before = sums_before(mass)

    count = edges.shape[-1]
    ranks = torch.arange(count, dtype=edges.dtype, device=edges.device).expand_as(edges)
    quantiles = (ranks + torch.rand_like(edges)) / count if jitter else ranks / (count - 1)

    # The clamp matters for NaN weights (an fp16 overflow), which must reach the loss rather than break a gather.
    interval = (torch.searchsorted(mass_before, quantiles, right=True) - 1).clamp(min=0)
    within = (quantiles - mass_before.gather(-1, interval)) / mass.gather(-1, interval)
    return torch.lerp(edges.gather(-1, interval), edges.gather(-1, interval + 1), within.clamp(0, 1))


def frustum_gaussians(rays: Rays, edges: Tensor) -> Gaussians:
    """The mean and variances of a point drawn evenly from each frustum."""
    # In terms of centre and half-width: differences of powers of the edges cancel badly in float32.
    starts, ends = edges[:, :-1], edges[:, 1:]
    centre = (ends + starts) / 2
    centre2 = centre.square()
    half2 = ((ends - starts) / 2).square()
    denominator = 3 * centre2 + half2
    ratio = half2 / denominator.clamp(min=torch.finfo(edges.dtype).tiny)
    depth = centre + 2 * centre * ratio
    axial = half2 / 3 - 4 / 15 * ratio.square() * (12 * centre2 - half2)
    radial = rays.radii.square() * (centre2 / 4 + half2 * (5 / 12 - 4 / 15 * ratio))

    directions = rays.directions[:, None, :]
    along = directions.square()
    across = 1 - along / along.sum(dim=-1, keepdim=True)
    means = rays.origins[:, None, :] + depth[..., None] * directions
    return Gaussians(means, axial[..., None] * along + radial[..., None] * across)
