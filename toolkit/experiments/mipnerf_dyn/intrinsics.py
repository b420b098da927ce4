"""A frame's lens, from the keys of the frame itself or else of its file."""

import math
from dataclasses import dataclass
from functools import cache

import torch

from toolkit import ToolkitError
from toolkit.experiments.nerf.cameras import Lens, distort, focal_length, undistort
from toolkit.experiments.nerf.json_entries import Entry

_IN_PIXELS = ("fl_x", "fl_y", "cx", "cy")
_ANGLES = {"camera_angle_x": "horizontal", "camera_angle_y": "vertical"}
_DISTORTION = ("k1", "k2", "k3", "p1", "p2")
_MODELS = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
# Each of these bends the rays in a way that a Lens cannot.
_UNSUPPORTED = (
    *("k4", "k5", "k6", "distortion_params", "is_fisheye", "ftheta_p1"),
    *("latlong", "equirectangular", "orthographic", "rolling_shutter"),
)
_REMEDY = "Undistort the images first, as COLMAP's image_undistorter does."


@dataclass(frozen=True)
class Intrinsics:
    place: str
    stated: dict[str, float]

    def lens(self, width: int, height: int, downscale: int) -> Lens:
        """For an image that has this size once it is shrunk by `downscale`."""
        stated = self.stated
        # The images may be smaller copies of those that were calibrated.
        full_width = stated.get("w", stated["h"] * width / height if "h" in stated else width * downscale)
        full_height = stated.get("h", full_width * height / width)
        across, down = width / full_width, height / full_height
        if stated.keys() & _IN_PIXELS and abs(full_height * across - height) > 1 + height / width:
            raise ToolkitError(
                f"{self.place} has a camera of {full_width:g}x{full_height:g} pixels, but its image is "
                f"{width * downscale}x{height * downscale}, which is another shape. Correct 'w' and 'h', or the image."
            )
        fl_x, fl_y = self._focal("x", width, across), self._focal("y", height, down)
        fl_x = fl_x or fl_y
        lens = Lens(
            fl_x,
            _unless_rounded(fl_y or fl_x, fl_x),
            _unless_rounded(stated["cx"] * across, width / 2) if "cx" in stated else width / 2,
            _unless_rounded(stated["cy"] * down, height / 2) if "cy" in stated else height / 2,
            *(stated.get(key, 0.0) for key in _DISTORTION),
        )
        if not _can_be_undone(lens, width, height):
            raise ToolkitError(f"{self.place} has a distortion too strong to undo at the image's corners. {_REMEDY}")
        return lens

    def _focal(self, axis: str, side: int, scale: float) -> float:
        """Zero if none is stated."""
        angle, in_pixels = self.stated.get(f"camera_angle_{axis}"), self.stated.get(f"fl_{axis}")
        by_angle = focal_length(side, angle) if angle else 0.0
        return _unless_rounded(in_pixels * scale, by_angle) if in_pixels else by_angle


def read_intrinsics(frame: Entry, document: Entry) -> Intrinsics:
    stated: dict[str, float] = {}
    for entry in (document, frame):
        _refuse_other_lenses(entry)
        keys = entry.fields.keys() & {*_IN_PIXELS, *_ANGLES, *_DISTORTION, "w", "h"}
        if keys & {"fl_x", "fl_y", *_ANGLES}:  # a frame's own focal length replaces the file's, in either spelling
            stated = {key: value for key, value in stated.items() if key not in ("fl_x", "fl_y", *_ANGLES)}
        for key in sorted(keys):
            stated[key] = value = entry.number(key)
            if key in _ANGLES and not 0 < value < math.pi:
                raise entry.refusal(key, f"the {_ANGLES[key]} field of view in radians, between 0 and pi")
            if key in ("fl_x", "fl_y", "w", "h") and value <= 0:
                raise entry.refusal(key, "a number of pixels above 0")
    if not stated.keys() & {"fl_x", "fl_y", *_ANGLES}:
        raise ToolkitError(f"{frame.place} has no 'camera_angle_x' or 'fl_x', and neither has its file. Add one.")
    return Intrinsics(frame.place, stated)


def _refuse_other_lenses(entry: Entry) -> None:
    fields = entry.fields
    other = [key for key in _UNSUPPORTED if (any(value) if isinstance(value := fields.get(key), list) else value)]
    if str(fields.get("camera_model", "OPENCV")).upper() not in _MODELS:
        other.insert(0, "camera_model")
    if other:
        raise ToolkitError(
            f"{entry.place}: '{other[0]}' is {fields[other[0]]!r}, but only a perspective camera with the distortion "
            f"{', '.join(_DISTORTION)} is supported. {_REMEDY}"
        )


def _unless_rounded(value: float, plain: float) -> float:
    """A file that states one camera in two ways gives the same rays as one that states it once."""
    return plain if math.isclose(value, plain, rel_tol=1e-5) else value


@cache
def _can_be_undone(lens: Lens, width: int, height: int) -> bool:
    x = (torch.tensor([0, 0, width, width], dtype=torch.float64) - lens.cx) / lens.fl_x
    y = (torch.tensor([0, height, 0, height], dtype=torch.float64) - lens.cy) / lens.fl_y
    shown_x, shown_y = distort(*undistort(x, y, lens[4:]), lens[4:])
    return bool((torch.hypot(shown_x - x, shown_y - y) * lens.fl_x < 0.05).all())
