"""The training set: every pixel of every frame."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.experiments.mipnerf_dyn.scene import Split
from toolkit.experiments.nerf.cameras import Rays


class PixelBatch(NamedTuple):
    rays: Rays
    times: Tensor  # [rays, 1]
    rgba: Tensor  # [rays, 4], bytes


class Pixels(Dataset[PixelBatch]):
    """Holds 4 bytes a pixel. Rays, ten times as large, are worked out for each batch."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._dtype = torch.get_default_dtype()
        self._rgba = torch.empty(len(split), split.camera.pixel_count, 4, dtype=torch.uint8)
        for frame in range(len(split)):
            self._rgba[frame] = split.rgba(frame).flatten(0, 1)

    def __len__(self) -> int:
        return len(self._split) * self._split.camera.pixel_count

    def __getitem__(self, index: int) -> PixelBatch:
        return self.__getitems__([index])

    def __getitems__(self, indices: Sequence[int]) -> PixelBatch:
        split = self._split
        flat = torch.as_tensor(indices)
        frames, pixels = flat // split.camera.pixel_count, flat % split.camera.pixel_count
        rays = split.camera.rays(split.poses[frames], pixels, frames)
        return PixelBatch(rays.cast(self._dtype), split.times[frames, None].to(self._dtype), self._rgba[frames, pixels])


def already_collated(batch: PixelBatch) -> PixelBatch:
    return batch
