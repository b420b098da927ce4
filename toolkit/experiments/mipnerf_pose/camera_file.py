"""An action's `camera.json`: calibrated cameras in OpenCV's convention, with y down and looking along +z."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from toolkit import ToolkitError
from toolkit.experiments.nerf.cameras import Rays, cone_radius
from toolkit.experiments.nerf.json_entries import Entry, read_json


@dataclass(frozen=True)
class CalibratedCamera:
    intrinsics: Tensor  # [3, 3], float64; the image's top left corner is at (0, 0)
    extrinsics: Tensor  # [4, 4], float64, world to camera

    def downscaled(self, factor: int) -> "CalibratedCamera":
        return CalibratedCamera(
            self.intrinsics / self.intrinsics.new_tensor([[factor], [factor], [1]]), self.extrinsics
        )

    def rays(self, pixels: Tensor, width: int) -> Rays:
        """Cones without end through the centres of `pixels`, which are numbered row by row."""
        column, row = (pixels % width).double(), (pixels // width).double()
        ones = torch.ones_like(row[:, None])
        to_world = self.extrinsics.inverse()
        on_image = torch.stack([column + 0.5, row + 0.5, torch.ones_like(row)], dim=-1)
        directions = on_image @ (to_world[:3, :3] @ self.intrinsics.inverse()).T
        radius = cone_radius(math.sqrt(self.intrinsics[0, 0] * self.intrinsics[1, 1]))
        return Rays(ones * to_world[:3, 3], directions, ones * radius, ones * 0, ones * math.inf)


class CameraFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._frames = read_json(path).fields

    def cameras(self, frame: int, wanted_by: str) -> dict[str, CalibratedCamera]:
        """A frame's cameras, in the order of their ids as text."""
        if str(frame) not in self._frames:
            raise ToolkitError(
                f'{self.path} has no key "{frame}", but {wanted_by} lists that frame. Add it, or remove the line.'
            )
        listed = Entry(self._frames[str(frame)], f"{self.path}, frame {frame}")
        return {
            name: _camera(name, Entry(listed.fields[name], f"{listed.place}, camera '{name}'"))
            for name in sorted(listed.fields)
        }


def _camera(name: str, entry: Entry) -> CalibratedCamera:
    if name in ("", ".", "..") or "/" in name:
        raise ToolkitError(f"{entry.place}: a camera's id must be the name of a folder in image/. Rename it.")
    intrinsics = entry.homogeneous_matrix("intrin", 3)
    if min(intrinsics[0, 0], intrinsics[1, 1]) <= 0 or intrinsics[1, 0] != 0:
        raise entry.refusal("intrin", "[[fx, skew, cx], [0, fy, cy], [0, 0, 1]], with fx and fy above 0")
    return CalibratedCamera(torch.from_numpy(intrinsics), torch.from_numpy(entry.rigid_motion("extrin")))
