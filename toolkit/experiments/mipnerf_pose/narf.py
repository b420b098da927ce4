"""NARF (Noguchi et al. 2021): encode a sample in every bone's frame, and learn which bone to believe."""

import torch
from torch import Tensor, nn

from toolkit.experiments.mipnerf_pose.encoder import Encoder
from toolkit.experiments.mipnerf_pose.skeleton import Pose, transform
from toolkit.experiments.nerf import encodings
from toolkit.experiments.nerf.cones import Gaussians

SCORER_WIDTH = 10


class LinearPerBone(nn.Module):
    """Separate linear layers in one matmul: [bones, samples, inputs] to [bones, samples, outputs]."""

    def __init__(self, bones: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(bones, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(bones, 1, outputs))

    def forward(self, features: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, features, self.weight)


class Narf(Encoder):
    def __init__(self, octaves: int, bone_count: int) -> None:
        super().__init__(octaves)
        frames = bone_count + 1
        self.scorers = nn.Sequential(
            LinearPerBone(frames, self.width, SCORER_WIDTH), nn.ReLU(), LinearPerBone(frames, SCORER_WIDTH, 1)
        )
        self.width *= frames

    def encode(self, samples: Gaussians, pose: Pose) -> Tensor:
        # As in TAVA, the variances are not turned with the bones.
        in_frames = samples._replace(means=transform(pose.to_bone[:, None], samples.means))
        codes = encodings.integrated(in_frames, self.octaves)
        shares = torch.softmax(self.scorers(codes).to(codes.dtype), dim=0)
        return (shares * codes).transpose(0, 1).flatten(1)
