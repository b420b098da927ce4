"""Cameras and the cones that their pixels see.

A pose is a 4x4 camera-to-world matrix in OpenGL's convention: x right, y up, looking along -z.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

_UNDISTORTION_STEPS = 30
_Focal = TypeVar("_Focal", float, Tensor)


class Rays(NamedTuple):
    """One cone a row. Directions are not normalised, so t in `origin + t * direction` is depth."""

    origins: Tensor  # [rays, 3]
    directions: Tensor  # [rays, 3]
    radii: Tensor  # [rays, 1], at depth 1
    near: Tensor  # [rays, 1]
    far: Tensor  # [rays, 1]

    def cast(self, dtype: torch.dtype) -> "Rays":
        return Rays(*(part.to(dtype) for part in self))

    def take(self, rows: Tensor) -> "Rays":
        return Rays(*(part[rows] for part in self))

    def split(self, size: int) -> list["Rays"]:
        return [Rays(*parts) for parts in zip(*(part.split(size) for part in self), strict=True)]


class Lens(NamedTuple):
    """Focal lengths and the optical centre, in pixels from the image's corner, and OpenCV's distortion."""

    fl_x: float
    fl_y: float
    cx: float
    cy: float
    k1: float = 0.0
    k2: float = 0.0
    k3: float = 0.0
    p1: float = 0.0
    p2: float = 0.0


@dataclass(frozen=True)
class Camera:
    """A camera without its pose: the image's size, a lens for each frame, and the depths between which it sees."""

    width: int
    height: int
    lenses: Tensor  # [frames, the fields of a Lens], float64
    near: float
    far: float

    @classmethod
    def pinhole(cls, width: int, height: int, focal: float, near: float, far: float) -> "Camera":
        lens = Lens(focal, focal, width / 2, height / 2)
        return cls(width, height, torch.tensor([lens], dtype=torch.float64), near, far)

    @property
    def pixel_count(self) -> int:
        return self.width * self.height

    def rays(self, poses: Tensor, pixels: Tensor, frames: Tensor | int = 0) -> Rays:
        """Cones through the centres of `pixels`, numbered row by row, from one pose and frame or from one for each."""
        lenses = self.lenses[frames].to(poses)
        fl_x, fl_y, cx, cy, *distortion = lenses.unbind(dim=-1)
        right = ((pixels % self.width).to(poses.dtype) + 0.5 - cx) / fl_x
        down = ((pixels // self.width).to(poses.dtype) + 0.5 - cy) / fl_y
        if lenses[..., -len(distortion) :].any():
            right, down = undistort(right, down, distortion)
        local = torch.stack([right, -down, -torch.ones_like(down)], dim=-1)
        # Not a matmul, which autocast would round to half precision.
        directions = (poses[..., :3, :3] * local[:, None, :]).sum(dim=-1)
        ones = torch.ones_like(directions[:, :1])
        radii = cone_radius((fl_x + fl_y)[..., None] / 2)
        return Rays(ones * poses[..., :3, 3], directions, ones * radii, ones * self.near, ones * self.far)

    def image_rays(self, pose: Tensor, frame: int = 0) -> Rays:
        return self.rays(pose, torch.arange(self.pixel_count, device=pose.device), frame)


def distort(x: Tensor, y: Tensor, distortion: Sequence[Tensor | float]) -> tuple[Tensor, Tensor]:
    """Where a lens shows the point that a pinhole would show at `x` and `y`, in focal lengths and with y down."""
    k1, k2, k3, p1, p2 = distortion
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    return x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)


def undistort(seen_x: Tensor, seen_y: Tensor, distortion: Sequence[Tensor | float]) -> tuple[Tensor, Tensor]:
    """The number of corrections is fixed, so that a ray does not depend on the others in its batch."""
    x, y = seen_x, seen_y
    for _ in range(_UNDISTORTION_STEPS):
        shown_x, shown_y = distort(x, y, distortion)
        x, y = x + (seen_x - shown_x), y + (seen_y - shown_y)
    return x, y


def cone_radius(focal: _Focal) -> _Focal:
    """At depth 1. A disc of this radius has the variance of a square pixel."""
    return 2 / (focal * math.sqrt(12))


def focal_length(width: int, field_of_view: float) -> float:
    """In pixels, for a horizontal field of view in radians."""
    return width / (2 * math.tan(field_of_view / 2))


def orbit_pose(azimuth: float, elevation: float, distance: float) -> Tensor:
    """The pose of a level camera that looks at the origin of a world whose z is up."""
    back = [math.cos(elevation) * math.cos(azimuth), math.cos(elevation) * math.sin(azimuth), math.sin(elevation)]
    pose = torch.eye(4, dtype=torch.float64)
    pose[:3, 0] = pose.new_tensor([-math.sin(azimuth), math.cos(azimuth), 0])
    pose[:3, 2] = pose.new_tensor(back)
    pose[:3, 1] = torch.linalg.cross(pose[:3, 2], pose[:3, 0])
    pose[:3, 3] = distance * pose[:3, 2]
    return pose


def turn_about_z(pose: Tensor, angle: float) -> Tensor:
    """Carry a camera around the world's vertical axis."""
    cos, sin = math.cos(angle), math.sin(angle)
    return torch.stack([cos * pose[0] - sin * pose[1], sin * pose[0] + cos * pose[1], pose[2], pose[3]])
