"""What every `pos_enc` does, in its plainest form."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from toolkit.experiments.mipnerf_pose.skeleton import Pose
from toolkit.experiments.nerf import encodings
from toolkit.experiments.nerf.cones import Gaussians
from toolkit.experiments.nerf.field import Radiance

FieldQuery = Callable[[Tensor], Radiance]


class Encoder(nn.Module):
    """Looks samples up in the field. This one is blind to the pose, and so is the baseline for its subclasses."""

    def __init__(self, octaves: int) -> None:
        super().__init__()
        self.octaves = octaves
        self.width = encodings.integrated_width(octaves)

    def forward(self, samples: Gaussians, pose: Pose, field: FieldQuery) -> tuple[Radiance, Tensor]:
        """The radiance of a flat list of samples, and which of them it failed to place in the field."""
        return field(self.encode(samples, pose)), torch.zeros_like(samples.means[:, 0], dtype=torch.bool)

    def encode(self, samples: Gaussians, pose: Pose) -> Tensor:
        return encodings.integrated(samples, self.octaves)

    def penalties(self, pose: Pose) -> dict[str, Tensor]:
        """Terms to add to the loss."""
        return {}
