"""Photographs of the subject, each with its camera and pose. Images stay on disk until they are asked for."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_pose.camera_file import CalibratedCamera
from toolkit.experiments.mipnerf_pose.motion_file import Motion
from toolkit.experiments.nerf.evaluation import Shot
from toolkit.experiments.nerf.pictures import read_rgba

CHECKED_PIXELS = 128
LEAST_SHARE_NEAR_BONES = 0.5


@dataclass(frozen=True)
class View:
    image: Path
    downscale: int
    camera: CalibratedCamera  # of the downscaled image
    motion: Motion
    frame: int

    def rgba(self) -> Tensor:
        return read_rgba(self.image, self.downscale)

    def check(self, world_dist: float) -> None:
        """Decode the image, and see that it shows the skeleton: cameras in another convention would train, badly."""
        alpha = self.rgba()[..., 3]
        opaque = (alpha.flatten() > 127).nonzero().squeeze(-1)
        pixels = opaque[:: len(opaque) // CHECKED_PIXELS + 1]
        rays = self.camera.rays(pixels, alpha.shape[1]).cast(torch.get_default_dtype())
        _, near_bones = self.motion.pose(self.frame).bones.bound(rays, world_dist)
        if len(near_bones) < LEAST_SHARE_NEAR_BONES * len(pixels):
            raise ToolkitError(
                f"{self.image}: {len(near_bones) / len(pixels):.0%} of its opaque pixels lie within "
                f"model.world_dist={world_dist} of a bone, but at least {LEAST_SHARE_NEAR_BONES:.0%} must. Check that "
                "the background is transparent, that 'intrin' fits the image's size, and that 'extrin' is "
                "world-to-camera with y down. If so, raise model.world_dist."
            )


@dataclass(frozen=True)
class Split:
    name: str  # as in the metric NAME/psnr
    views: list[View]

    def __len__(self) -> int:
        return len(self.views)

    def at_most(self, count: int) -> "Split":
        """The same choice in every run. Not every nth view, which could be one camera's alone."""
        chosen = random.Random(0).sample(range(len(self)), min(count, len(self)))
        return replace(self, views=[self.views[index] for index in sorted(chosen)])

    def rgba(self, index: int) -> Tensor:
        return self.views[index].rgba()

    def shot(self, index: int) -> Shot:
        view = self.views[index]
        height, width, _ = view.rgba().shape
        return Shot(view.camera.rays(torch.arange(height * width), width), view.motion.pose(view.frame), height, width)
