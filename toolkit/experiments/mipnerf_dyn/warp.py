"""The network that carries a point at some time to its place in the static field."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from toolkit.experiments.nerf import encodings
from toolkit.experiments.nerf.field import Trunk
from toolkit.experiments.ranges import Count


@dataclass(frozen=True)
class WarpShape:
    depth: Count
    width: Count
    position_octaves: encodings.Octaves
    time_octaves: encodings.Octaves


class Warp(nn.Module):
    def __init__(self, shape: WarpShape) -> None:
        super().__init__()
        self.shape = shape
        inputs = encodings.positional_width(3, shape.position_octaves)
        inputs += encodings.positional_width(1, shape.time_octaves)
        self.trunk = Trunk(inputs, shape.depth, shape.width)
        self.offset = nn.Linear(shape.width, 3)
        # Training starts from a scene at rest.
        nn.init.zeros_(self.offset.weight)
        nn.init.zeros_(self.offset.bias)

    def forward(self, points: Tensor, times: Tensor) -> Tensor:
        """Move points [rays, intervals, 3], at one time [1, 1] or each ray's at its own [rays, 1]."""
        where = encodings.positional(points, self.shape.position_octaves)
        when = encodings.positional(times, self.shape.time_octaves)[:, None, :].expand(*points.shape[:2], -1)
        offsets: Tensor = self.offset(self.trunk(torch.cat([where, when], dim=-1)))
        return points + offsets.to(points.dtype)
