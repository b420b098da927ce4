"""Learned linear blend skinning, which carries a point of the body at rest to its posed place."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from toolkit.experiments.mipnerf_pose.skeleton import Pose, pose_vector_width, transform
from toolkit.experiments.nerf import encodings
from toolkit.experiments.nerf.field import Trunk
from toolkit.experiments.ranges import Count

SHARPNESS = 5
POINTS_PER_BONE = 5
# Near its ends a bone shares its points with its neighbours.
OWNED_FRACTIONS = (0.1, 0.9)


@dataclass(frozen=True)
class SkinningShape:
    depth: Count
    width: Count
    octaves: encodings.Octaves


class Skinning(nn.Module):
    """Its networks ignore autocast: half precision is far coarser than the tolerance to which they are inverted."""

    def __init__(self, bone_count: int, shape: SkinningShape, *, offsets: bool) -> None:
        super().__init__()
        self.octaves = shape.octaves
        inputs = encodings.positional_width(3, shape.octaves)
        self.scores = nn.Sequential(Trunk(inputs, shape.depth, shape.width), nn.Linear(shape.width, bone_count + 1))
        self.offset: nn.Module | None = None
        if offsets:
            last = nn.Linear(shape.width, 3)
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
            self.offset = nn.Sequential(Trunk(inputs + pose_vector_width(bone_count), shape.depth, shape.width), last)

    def forward(self, points: Tensor, pose: Pose) -> Tensor:
        with torch.autocast(points.device.type, enabled=False):
            blended = (self._weights(points) @ pose.from_rest.flatten(1)).unflatten(-1, (3, 4))
            posed = transform(blended, points)
            return posed if self.offset is None else posed + self._offsets(points, pose)

    def penalties(self, pose: Pose) -> dict[str, Tensor]:
        """A point on a bone should follow that bone alone, and need no offset."""
        bones = pose.rest_bones
        count, device = len(bones.heads), bones.heads.device
        fractions = bones.heads.new_empty(POINTS_PER_BONE, count)
        own_bone = torch.eye(count, count + 1, device=device)
        with torch.autocast(device.type, enabled=False):
            weights = self._weights(bones.points_along(fractions.uniform_(*OWNED_FRACTIONS)))
            penalties = {"bone_loss": (weights - own_bone).square().mean()}
            if self.offset is not None:
                offsets = self._offsets(bones.points_along(torch.rand_like(fractions)), pose)
                penalties["offset_loss"] = offsets.square().mean()
        return penalties

    def _weights(self, points: Tensor) -> Tensor:
        return torch.softmax(SHARPNESS * self.scores(encodings.positional(points, self.octaves)), dim=-1)

    def _offsets(self, points: Tensor, pose: Pose) -> Tensor:
        assert self.offset is not None
        where = encodings.positional(points, self.octaves)
        offsets: Tensor = self.offset(torch.cat([where, pose.vector.expand(*points.shape[:-1], -1)], dim=-1))
        return offsets
