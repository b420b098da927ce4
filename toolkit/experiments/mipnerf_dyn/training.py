"""The loss and the optimizer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from toolkit.experiments.mipnerf_dyn.model import DynamicMipNerf
from toolkit.experiments.mipnerf_dyn.pixels import PixelBatch
from toolkit.experiments.mipnerf_dyn.settings import OptimizerSettings
from toolkit.experiments.nerf.pictures import over_background
from toolkit.experiments.nerf.renderer import photometric_loss
from toolkit.experiments.nerf.soap import Soap


def pixel_loss(model: nn.Module, batch: PixelBatch, *, random_background: bool) -> dict[str, Tensor]:
    # Only empty space matches a background that keeps changing; white fog would match a white one.
    background = torch.rand_like(batch.rays.origins) if random_background else torch.ones_like(batch.rays.origins)
    rendering = model(batch.rays, batch.times, background, jitter=True)
    return photometric_loss(rendering, over_background(batch.rgba, background))


def make_optimizer(model: DynamicMipNerf, settings: OptimizerSettings) -> Optimizer:
    groups: list[dict[str, Any]] = [{"params": model.field.parameters()}]
    if model.warp is not None:
        groups.append({"params": model.warp.parameters(), "lr": settings.lr * settings.warp_lr_factor})
    return (Soap if settings.name == "soap" else Adam)(groups, lr=settings.lr)
