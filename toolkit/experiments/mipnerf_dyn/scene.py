"""A scene's folder as cameras, times and images."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_dyn.capture import split_capture
from toolkit.experiments.mipnerf_dyn.transforms import Transforms, read_transforms
from toolkit.experiments.nerf.cameras import Camera, turn_about_z
from toolkit.experiments.nerf.evaluation import Shot
from toolkit.experiments.nerf.pictures import read_rgba

SplitName = Literal["train", "val", "test"]
SPLITS: tuple[str, ...] = get_args(SplitName)
# NeRF-synthetic's convention, which its files leave unsaid.
DEFAULT_NEAR, DEFAULT_FAR = 2.0, 6.0


@dataclass(frozen=True)
class Split:
    """Frames of one size. Images stay on disk until they are asked for."""

    name: str
    camera: Camera
    poses: Tensor  # [frames, 4, 4], float64
    times: Tensor  # [frames], float64; zero where the file gives none
    image_paths: list[Path]
    downscale: int

    def __len__(self) -> int:
        return len(self.image_paths)

    def first_frame_only(self) -> "Split":
        return replace(self, poses=self.poses[:1], times=self.times[:1], image_paths=self.image_paths[:1])

    def rgba(self, frame: int) -> Tensor:
        return read_rgba(self.image_paths[frame], self.downscale)

    def shot(self, frame: int) -> Shot:
        return self._shot(self.poses[frame], float(self.times[frame]), frame)

    def animation(self, frames: int, *, scene_moves: bool) -> Iterator[Shot]:
        """The first camera watches a moving scene from start to end, or circles a static one."""
        for frame in range(frames):
            if scene_moves:
                yield self._shot(self.poses[0], frame / max(frames - 1, 1))
            else:
                yield self._shot(turn_about_z(self.poses[0], math.tau * frame / frames), 0.0)

    def _shot(self, pose: Tensor, time: float, frame: int = 0) -> Shot:
        rays = self.camera.image_rays(pose, frame)
        return Shot(rays, torch.tensor([[time]]), self.camera.height, self.camera.width)


class Scene:
    """A scene folder, rescaled so that every scene is as deep as NeRF-synthetic's and one model size fits all."""

    def __init__(self, root: Path, downscale: int = 1) -> None:
        if not root.is_dir():
            raise ToolkitError(f"{root} is not a folder. Point data.root at the one that holds the transforms files.")
        self._root = root
        self._downscale = downscale
        is_capture = (root / "transforms.json").exists() and not self._path("train").exists()
        path = root / "transforms.json" if is_capture else self._path("train")
        first = read_transforms(path, default_near=DEFAULT_NEAR, default_far=DEFAULT_FAR)
        self._known = split_capture(first) if is_capture else {"train": first}
        self._train = train = self._known["train"]
        # The point of the files' world that is the field's origin, and the field's length for one of theirs.
        self.placement = (train.centre, (DEFAULT_FAR - DEFAULT_NEAR) / (train.far - train.near))

    @property
    def moves(self) -> bool:
        return self._train.has_times

    def read_splits(self, required: Collection[str]) -> dict[str, Split]:
        """The required splits, and any other that the folder has."""
        names = [name for name in SPLITS if name in required or name in self._known or self._path(name).exists()]
        return {name: self.read_split(name) for name in names}

    def read_split(self, name: str) -> Split:
        """Read a split, decoding each of its images once so that a broken one is found now."""
        transforms = self._known.get(name) or read_transforms(
            self._path(name), default_near=self._train.near, default_far=self._train.far
        )
        if self.moves and not transforms.has_times:
            raise ToolkitError(
                f"{transforms.path} gives its frames no 'time', but {self._train.path.name} does. Add the times."
            )
        width, height = self._image_size(transforms)
        centre, scale = self.placement
        lenses = [frame.intrinsics.lens(width, height, self._downscale) for frame in transforms.frames]
        camera = Camera(
            width, height, torch.tensor(lenses, dtype=torch.float64), transforms.near * scale, transforms.far * scale
        )
        poses = torch.from_numpy(np.stack([frame.pose for frame in transforms.frames]))
        poses[:, :3, 3] = (poses[:, :3, 3] - poses.new_tensor(centre)) * scale
        times = poses.new_tensor([frame.time or 0.0 for frame in transforms.frames])
        return Split(name, camera, poses, times, [frame.image for frame in transforms.frames], self._downscale)

    def _path(self, split: str) -> Path:
        return self._root / f"transforms_{split}.json"

    def _image_size(self, transforms: Transforms) -> tuple[int, int]:
        first, *others = (frame.image for frame in transforms.frames)
        height, width, _ = read_rgba(first, self._downscale).shape
        for path in others:
            other_height, other_width, _ = read_rgba(path, self._downscale).shape
            if (other_width, other_height) != (width, height):
                factor = self._downscale
                raise ToolkitError(
                    f"{path} is {other_width * factor}x{other_height * factor}, but {first} is "
                    f"{width * factor}x{height * factor}. Give the images of a split one size."
                )
        return width, height
