"""The training set, the loss and the optimizer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam
from torch.utils.data import Dataset

from toolkit.experiments.mipnerf_pose.model import PosedMipNerf
from toolkit.experiments.mipnerf_pose.settings import OptimizerSettings, Settings
from toolkit.experiments.mipnerf_pose.skeleton import Pose
from toolkit.experiments.mipnerf_pose.views import View
from toolkit.experiments.nerf.cameras import Rays
from toolkit.experiments.nerf.pictures import over_background
from toolkit.experiments.nerf.renderer import photometric_loss

# Pixels tried for each one wanted: enough for a body that fills an eighth of its image.
OVERDRAW = 8


class ViewSample(NamedTuple):
    rays: Rays
    pose: Pose
    rgba: Tensor  # [rays, 4], bytes


class ViewSamples(Dataset[ViewSample]):
    """Random pixels of each view, drawn anew on each visit. Those near the skeleton come first: no other can teach."""

    def __init__(self, views: Sequence[View], rays_per_view: int, world_dist: float) -> None:
        self._views, self._count, self._world_dist = views, rays_per_view, world_dist

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: int) -> ViewSample:
        view = self._views[index]
        rgba, pose = view.rgba(), view.motion.pose(view.frame)
        height, width, _ = rgba.shape
        pixels = torch.randint(height * width, (OVERDRAW * self._count,))
        rays = view.camera.rays(pixels, width).cast(torch.get_default_dtype())
        _, near_body = pose.bones.bound(rays, self._world_dist)
        rows = torch.cat([near_body, torch.arange(self._count)])[: self._count]
        return ViewSample(rays.take(rows), pose, rgba.flatten(0, 1)[pixels[rows]])


def only_sample(samples: list[ViewSample]) -> ViewSample:
    """A micro-batch is one view, so that all its rays share a pose."""
    (sample,) = samples
    return sample


def view_loss(model: PosedMipNerf, sample: ViewSample, *, settings: Settings) -> dict[str, Tensor]:
    # Only empty space matches a background that keeps changing.
    background = torch.rand_like(sample.rays.origins if settings.background == "per_ray" else sample.rays.origins[0])
    rendering = model(sample.rays, sample.pose, background, jitter=True)
    metrics = photometric_loss(rendering, over_background(sample.rgba, background))
    weights = {"bone_loss": settings.snarf.bone_loss, "offset_loss": settings.snarf.offset_loss}
    for name, penalty in model.encoder.penalties(sample.pose).items():
        metrics |= {name: penalty, "loss": metrics["loss"] + weights[name] * penalty}
    return metrics


def make_optimizer(model: PosedMipNerf, settings: OptimizerSettings) -> Adam:
    groups: list[dict[str, Any]] = [{"params": model.field.parameters()}]
    if encoder_parameters := list(model.encoder.parameters()):
        groups.append({"params": encoder_parameters, "lr": settings.lr * settings.encoder_lr_factor})
    return Adam(groups, lr=settings.lr)
