"""SNARF (Chen et al. 2021): the field holds the body at rest, and a search finds where each sample came from."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from toolkit.experiments.mipnerf_pose import broyden
from toolkit.experiments.mipnerf_pose.encoder import Encoder, FieldQuery
from toolkit.experiments.mipnerf_pose.skeleton import Pose, rows_where, transform
from toolkit.experiments.mipnerf_pose.skinning import Skinning, SkinningShape
from toolkit.experiments.nerf.cones import Gaussians
from toolkit.experiments.nerf.field import Radiance
from toolkit.experiments.ranges import Count, Positive


@dataclass(frozen=True)
class SnarfShape:
    net: SkinningShape
    offsets: bool
    solver: broyden.SolverLimits
    nearest_bones: Count
    cano_dist: Positive


class Snarf(Encoder):
    def __init__(self, octaves: int, bone_count: int, shape: SnarfShape) -> None:
        super().__init__(octaves)
        self.shape = shape
        self.skinning = Skinning(bone_count, shape.net, offsets=shape.offsets)

    def forward(self, samples: Gaussians, pose: Pose, field: FieldQuery) -> tuple[Radiance, Tensor]:
        skin = partial(self.skinning, pose=pose)
        # Only the densest root has a gradient, so the others need no graph.
        with torch.no_grad():
            starts = self._starts(samples.means, pose)
            count, tries, _ = starts.shape
            targets = samples.means[:, None].expand_as(starts).flatten(0, 1)
            roots, converged = broyden.solve(skin, targets, starts.flatten(0, 1), self.shape.solver)
            usable = rows_where(converged & (pose.rest_bones.distances(roots).amin(dim=-1) < self.shape.cano_dist))
            found = field(self.encode(Gaussians(roots[usable], samples.variances[usable // tries]), pose)).densities
            densities = torch.full_like(roots[:, 0], -torch.inf).index_copy(0, usable, found).view(count, tries)
            rows = rows_where(densities.amax(dim=-1) != -torch.inf)
            densest = roots[rows * tries + densities.argmax(dim=-1)[rows]]
        at_rest = Gaussians(broyden.with_implicit_gradient(skin, densest), samples.variances[rows])
        return field(self.encode(at_rest, pose)).spread(rows, count), ~converged.view(count, tries).any(dim=-1)

    def penalties(self, pose: Pose) -> dict[str, Tensor]:
        return self.skinning.penalties(pose)

    def _starts(self, points: Tensor, pose: Pose) -> Tensor:
        """Where each point would rest if it moved with one of its nearest bones, or not at all: [points, tries, 3]."""
        # A stable sort, because bones that meet at a joint are often equally near.
        nearest = pose.bones.distances(points).argsort(dim=-1, stable=True)[:, : self.shape.nearest_bones]
        return torch.cat([transform(pose.to_rest[nearest], points[:, None]), points[:, None]], dim=1)
