"""Volume rendering in two passes: a coarse one finds the surfaces, and a fine one samples them closely."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.experiments.nerf.cameras import Rays
from toolkit.experiments.nerf.cones import Gaussians, even_edges, frustum_gaussians, resample_edges
from toolkit.experiments.nerf.field import Radiance
from toolkit.experiments.nerf.prefix_sums import sums_before

COARSE_LOSS_WEIGHT = 0.1


class Rendering(NamedTuple):
    """The colours [rays, 3] that each pass found."""

    coarse: Tensor
    fine: Tensor


def render(
    radiance_at: Callable[[Gaussians], Radiance],
    rays: Rays,
    background: Tensor,
    intervals: int,
    *,
    jitter: bool,
    train_coarse: bool = True,
) -> Rendering:
    """Render `rays` in front of `background`, one colour or one a ray. Without `jitter` nothing is random."""
    edges = even_edges(rays, intervals, jitter=jitter)
    with nullcontext() if train_coarse else torch.no_grad():
        coarse, weights = composite(radiance_at(frustum_gaussians(rays, edges)), rays, edges, background)
    edges = resample_edges(edges, weights, jitter=jitter)
    fine, _ = composite(radiance_at(frustum_gaussians(rays, edges)), rays, edges, background)
    return Rendering(coarse, fine)


def composite(radiance: Radiance, rays: Rays, edges: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
    """Each ray's colour, and each interval's share in it."""
    lengths = edges.diff(dim=-1) * rays.directions.norm(dim=-1, keepdim=True)
    optical_depths = radiance.densities * lengths
    weights = -torch.expm1(-optical_depths) * torch.exp(-sums_before(optical_depths))
    emitted = (weights[..., None] * radiance.colours).sum(dim=-2)
    return emitted + (1 - weights.sum(dim=-1, keepdim=True)) * background, weights


def photometric_loss(rendering: Rendering, target: Tensor) -> dict[str, Tensor]:
    fine = (rendering.fine - target).square().mean()
    coarse = (rendering.coarse - target).square().mean()
    return {"loss": fine + COARSE_LOSS_WEIGHT * coarse, "mse": fine}
