"""A radiance field that exists only near a skeleton, and that an encoder ties to the skeleton's pose."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from toolkit.experiments.mipnerf_pose.encoder import Encoder
from toolkit.experiments.mipnerf_pose.narf import Narf
from toolkit.experiments.mipnerf_pose.skeleton import Pose, pose_vector_width, rows_where
from toolkit.experiments.mipnerf_pose.snarf import Snarf, SnarfShape
from toolkit.experiments.nerf.cameras import Rays
from toolkit.experiments.nerf.cones import Gaussians
from toolkit.experiments.nerf.encodings import SomeOctaves
from toolkit.experiments.nerf.field import Field, FieldShape, Radiance, Shading
from toolkit.experiments.nerf.renderer import Rendering, render
from toolkit.experiments.ranges import Count, Positive

EncoderName = Literal["snarf", "narf", "blind"]


@dataclass(frozen=True)
class MatteFieldShape(FieldShape):
    view_dependent: Literal[False] = False


@dataclass(frozen=True)
class ModelShape:
    shading: Literal["none", "implicit", "implicit_AO"]
    world_dist: Positive
    intervals: Count
    octaves: SomeOctaves
    field: MatteFieldShape


class PosedMipNerf(nn.Module):
    def __init__(self, shape: ModelShape, pos_enc: EncoderName, snarf: SnarfShape, bone_count: int) -> None:
        super().__init__()
        self.shape = shape
        self.encoder = _make_encoder(pos_enc, shape.octaves, snarf, bone_count)
        shading = Shading(pose_vector_width(bone_count), only_darkens=shape.shading == "implicit_AO")
        self.field = Field(self.encoder.width, shape.field, None if shape.shading == "none" else shading)

    def forward(self, rays: Rays, pose: Pose, background: Tensor, *, jitter: bool) -> Rendering:
        """Render `rays` of the body in one pose, in front of one colour or one a ray."""
        background = background.expand_as(rays.origins)
        near_body, rows = pose.bones.bound(rays, self.shape.world_dist)
        radiance_at = partial(self.radiance_at, pose=pose)
        passes = render(radiance_at, near_body, background[rows], self.shape.intervals, jitter=jitter)
        return Rendering(*(background.index_copy(0, rows, colours) for colours in passes))

    def radiance_at(self, gaussians: Gaussians, pose: Pose) -> Radiance:
        grid = gaussians.means.shape[:2]
        within_reach = pose.bones.distances(gaussians.means.flatten(0, 1)).amin(dim=-1) < self.shape.world_dist
        rows = rows_where(within_reach)
        radiance, failed = self.encoder(gaussians.take(rows), pose, partial(self.field, condition=pose.vector))
        radiance = Radiance(*(part.unflatten(0, grid) for part in radiance.spread(rows, grid.numel())))
        if not failed.any():
            return radiance
        gaps = torch.zeros_like(within_reach).index_copy(0, rows, failed)
        return fill_gaps(radiance, gaps.view(grid), gaussians.means)


def fill_gaps(radiance: Radiance, gaps: Tensor, means: Tensor) -> Radiance:
    """Interpolate the samples marked in `gaps`, which hold zeros, between the nearest others on their ray."""
    last = gaps.shape[-1] - 1
    places = torch.arange(last + 1, device=gaps.device)
    # A gap that reaches an end of its ray fades to the zeros there.
    before = places.where(~gaps, 0).cummax(dim=-1).values
    after = places.where(~gaps, last).flip(-1).cummin(dim=-1).values.flip(-1)
    depths = (means - means[:, :1]).norm(dim=-1)
    start, end = depths.gather(-1, before), depths.gather(-1, after)
    fractions = ((depths - start) / (end - start).clamp(min=torch.finfo(depths.dtype).tiny)).clamp(0, 1)
    both = torch.cat([radiance.densities[..., None], radiance.colours], dim=-1)
    sides = [both.gather(1, side[..., None].expand_as(both)) for side in (before, after)]
    filled = torch.lerp(sides[0], sides[1], fractions[..., None])
    return Radiance(filled[..., 0], filled[..., 1:])


def _make_encoder(name: EncoderName, octaves: int, snarf: SnarfShape, bone_count: int) -> Encoder:
    if name == "snarf":
        return Snarf(octaves, bone_count, snarf)
    return Narf(octaves, bone_count) if name == "narf" else Encoder(octaves)
