"""Pinhole cameras and the cones that their pixels see.

A pose is a 4x4 camera-to-world matrix in OpenGL's convention: x right, y up, looking along -z.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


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


@dataclass(frozen=True)
class Camera:
    """A camera without its pose: image size and focal length in pixels, and the depths between which it sees."""

    width: int
    height: int
    focal: float
    near: float
    far: float

    @property
    def pixel_count(self) -> int:
        return self.width * self.height

    def rays(self, poses: Tensor, pixels: Tensor) -> Rays:
        """Cones through the centres of `pixels`, numbered row by row, from one pose or from a pose for each."""
        column = (pixels % self.width).to(poses.dtype)
        row = (pixels // self.width).to(poses.dtype)
        right = (column + 0.5 - self.width / 2) / self.focal
        up = -(row + 0.5 - self.height / 2) / self.focal
        local = torch.stack([right, up, -torch.ones_like(up)], dim=-1)
        # Not a matmul, which autocast would round to half precision.
        directions = (poses[..., :3, :3] * local[:, None, :]).sum(dim=-1)
        ones = torch.ones_like(directions[:, :1])
        radius = cone_radius(self.focal)
        return Rays(ones * poses[..., :3, 3], directions, ones * radius, ones * self.near, ones * self.far)

    def image_rays(self, pose: Tensor) -> Rays:
        return self.rays(pose, torch.arange(self.pixel_count, device=pose.device))


def cone_radius(focal: float) -> float:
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
