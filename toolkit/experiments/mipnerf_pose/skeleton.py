"""Bones, poses, and the space near them."""

from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.experiments.nerf.cameras import Rays

# Stands in for the squared length of a bone that has none, or that a ray sees end on.
TINY = 1e-12


class Bones(NamedTuple):
    heads: Tensor  # [bones, 3]
    tails: Tensor  # [bones, 3]

    def points_along(self, fractions: Tensor) -> Tensor:
        """For fractions [points, bones] of the way from head to tail, the points [points, bones, 3]."""
        return torch.lerp(self.heads, self.tails, fractions[..., None])

    def distances(self, points: Tensor) -> Tensor:
        """From each of `points` [points, 3] to each bone: [points, bones]."""
        # Coordinates come first, since CPUs are slow at summing a short last axis.
        spans = (self.tails - self.heads).T[..., None]
        offsets = points.T.contiguous()[:, None] - self.heads.T[..., None]
        fractions = ((offsets * spans).sum(dim=0) / spans.square().sum(dim=0).clamp(min=TINY)).clamp(0, 1)
        return torch.sqrt((offsets - fractions * spans).square().sum(dim=0).T)

    def bound(self, rays: Rays, reach: float) -> tuple[Rays, Tensor]:
        """The rays that pass within `reach` of a bone, cut to the depths around those bones, and their rows."""
        speeds: Tensor = rays.directions.norm(dim=-1, keepdim=True)
        forward = (rays.directions / speeds)[:, None]

        def across(vectors: Tensor) -> Tensor:
            return vectors - (vectors * forward).sum(dim=-1, keepdim=True) * forward

        to_heads, spans = self.heads - rays.origins[:, None], self.tails - self.heads
        seen_spans = across(spans)
        fractions = -(to_heads * seen_spans).sum(dim=-1) / seen_spans.square().sum(dim=-1).clamp(min=TINY)
        to_closest = to_heads + fractions.clamp(0, 1)[..., None] * spans
        depths, margins = (to_closest * forward).sum(dim=-1) / speeds, (spans.norm(dim=-1) / 2 + reach) / speeds
        passes = across(to_closest).norm(dim=-1) < reach
        near = (depths - margins).where(passes, torch.inf).amin(dim=-1, keepdim=True).maximum(rays.near)
        far = (depths + margins).where(passes, -torch.inf).amax(dim=-1, keepdim=True).minimum(rays.far)
        rows = rows_where((near < far).squeeze(-1))
        return rays._replace(near=near, far=far).take(rows), rows


class Pose(NamedTuple):
    """Transforms are [bones + 1, 3, 4]. The last is the background's, which never moves."""

    bones: Bones
    rest_bones: Bones
    to_bone: Tensor  # from the world into each bone's own frame
    from_rest: Tensor
    to_rest: Tensor
    vector: Tensor  # [9 * bones]: zero at rest, and blind to where the whole body stands and faces


def make_pose(matrices: Tensor, tails: Tensor, rest_matrices: Tensor, rest_tails: Tensor) -> Pose:
    """From bone-to-world matrices [bones, 4, 4] and tails [bones, 3], posed and at rest."""
    dtype, identity = torch.get_default_dtype(), torch.eye(4, dtype=matrices.dtype)

    def with_background(transforms: Tensor) -> Tensor:
        return torch.cat([transforms, identity[None]])[:, :3].to(dtype)

    from_rest = matrices @ rest_matrices.inverse()
    to_rest = from_rest.inverse()
    return Pose(
        bones=Bones(matrices[:, :3, 3].to(dtype), tails.to(dtype)),
        rest_bones=Bones(rest_matrices[:, :3, 3].to(dtype), rest_tails.to(dtype)),
        to_bone=with_background(matrices.inverse()),
        from_rest=with_background(from_rest),
        to_rest=with_background(to_rest),
        vector=(to_rest[0] @ from_rest - identity)[:, :3, :3].flatten().to(dtype),
    )


def pose_vector_width(bone_count: int) -> int:
    return 9 * bone_count


def transform(transforms: Tensor, points: Tensor) -> Tensor:
    """Apply transforms [..., 3, 4] to points [..., 3]. Not a matmul, which autocast would round."""
    x, y, z = points[..., None].unbind(dim=-2)
    return transforms[..., 0] * x + transforms[..., 1] * y + transforms[..., 2] * z + transforms[..., 3]


def rows_where(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(-1)
