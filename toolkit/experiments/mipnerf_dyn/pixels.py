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
    """Holds 4 bytes a pixel. Rays, ten times as large, are worked out for each batch.

    Empty space is soon learnt, so an epoch has each pixel that is not transparent `object_repeats` times.
    """

    def __init__(self, split: Split, object_repeats: int = 1) -> None:
        self._split, self._object_repeats = split, object_repeats
        self._dtype = torch.get_default_dtype()
        self._rgba = torch.empty(len(split), split.camera.pixel_count, 4, dtype=torch.uint8)
        for frame in range(len(split)):
            self._rgba[frame] = split.rgba(frame).flatten(0, 1)
        alphas = self._rgba[..., 3].flatten()
        self._pixel_count, has_repeats = len(alphas), object_repeats > 1 and not alphas.all()
        self._repeated = alphas.nonzero().flatten() if has_repeats else torch.empty(0, dtype=torch.long)

    def __len__(self) -> int:
        return self._pixel_count + (self._object_repeats - 1) * len(self._repeated)

    def __getitem__(self, index: int) -> PixelBatch:
        return self.__getitems__([index])

    def __getitems__(self, indices: Sequence[int]) -> PixelBatch:
        split = self._split
        flat = torch.as_tensor(indices)
        if len(self._repeated):
            repeat = self._repeated[(flat - self._pixel_count) % len(self._repeated)]
            flat = torch.where(flat < self._pixel_count, flat, repeat)
        frames, pixels = flat // split.camera.pixel_count, flat % split.camera.pixel_count
        rays = split.camera.rays(split.poses[frames], pixels, frames)
        return PixelBatch(rays.cast(self._dtype), split.times[frames, None].to(self._dtype), self._rgba[frames, pixels])


def already_collated(batch: PixelBatch) -> PixelBatch:
    return batch
