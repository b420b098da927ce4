"""Parse and check one `transforms_*.json` of a NeRF-synthetic or D-NeRF folder."""

import json
import math
import os
import reprlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from toolkit import ToolkitError

# Loose enough for matrices that were printed with two decimals.
ROTATION_TOLERANCE = 0.02


@dataclass(frozen=True)
class Frame:
    image: Path
    pose: NDArray[np.float64]
    time: float | None


@dataclass(frozen=True)
class Transforms:
    path: Path
    field_of_view: float
    near: float
    far: float
    frames: list[Frame]

    @property
    def has_times(self) -> bool:
        return self.frames[0].time is not None


def read_transforms(path: Path, *, default_near: float, default_far: float) -> Transforms:
    document = _Entry(_parse(path), str(path))
    field_of_view = document.number("camera_angle_x")
    if not 0 < field_of_view < math.pi:
        raise document.refusal("camera_angle_x", "the horizontal field of view in radians, between 0 and pi")
    near, far = document.number("near", default_near), document.number("far", default_far)
    if not 0 <= near < far:
        raise ToolkitError(f"{path}: 'near' is {near} and 'far' is {far}, but 0 <= near < far must hold. Correct them.")

    listed = document.value("frames")
    if not isinstance(listed, list) or not listed:
        raise document.refusal("frames", "a list of at least one frame")
    entries = [_Entry(entry, f"{path}, frames[{index}]") for index, entry in enumerate(listed)]
    frames = [Frame(_image(entry, path.parent), _pose(entry), _time(entry)) for entry in entries]
    untimed = [entry for entry in entries if "time" not in entry.fields]
    if 0 < len(untimed) < len(entries):
        raise ToolkitError(f"{untimed[0].place} has no 'time', but other frames do. Give every frame a time, or none.")
    return Transforms(path, field_of_view, near, far, frames)


class _Entry:
    """A JSON object that knows its place, for messages."""

    def __init__(self, fields: object, place: str) -> None:
        if not isinstance(fields, dict):
            raise ToolkitError(f"{place} is {reprlib.repr(fields)}, but must be a JSON object. Correct it.")
        self.fields: dict[str, Any] = fields
        self.place = place

    def value(self, key: str) -> Any:
        if key not in self.fields:
            raise ToolkitError(f"{self.place} has no '{key}', which the NeRF-synthetic format requires. Add it.")
        return self.fields[key]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.value(key) if default is None else self.fields.get(key, default)
        if not _is_number(value):
            raise self.refusal(key, "a finite number")
        return float(value)

    def refusal(self, key: str, rule: str) -> ToolkitError:
        found = reprlib.repr(self.fields[key])
        return ToolkitError(f"{self.place}: '{key}' is {found}, but must be {rule}. Correct it.")


def _parse(path: Path) -> object:
    try:
        # Given bytes, `json` handles a byte-order mark and UTF-16 itself.
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ToolkitError(
            f"{path} is missing. A scene needs transforms_train.json and transforms_val.json, and "
            "transforms_test.json for its test split. Add the file, or point data.root at the folder that has it."
        ) from None
    except (OSError, ValueError) as error:
        raise ToolkitError(f"{path} is not readable as JSON ({error}). Repair or restore it.") from error


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def _image(entry: _Entry, root: Path) -> Path:
    written = entry.value("file_path")
    if not isinstance(written, str) or not written:
        raise entry.refusal("file_path", "an image's path, such as './train/r_0'")
    relative = Path(os.path.normpath(written.replace("\\", "/")))
    if relative.is_absolute() or ".." in relative.parts:
        raise entry.refusal("file_path", "a relative path inside the scene's folder, since only that is hashed")
    # Not `with_suffix`: a name such as `frame.001` has no extension to replace.
    candidates = (root / relative, root / f"{relative}.png")
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise ToolkitError(
        f"{entry.place} names an image that is missing: there is no {candidates[0]} or {candidates[1].name}. "
        "Restore the image, or remove the frame."
    )


def _pose(entry: _Entry) -> NDArray[np.float64]:
    rows = entry.value("transform_matrix")
    if not (_is_list_of_four(rows) and all(_is_list_of_four(row) and all(map(_is_number, row)) for row in rows)):
        raise entry.refusal("transform_matrix", "4 rows of 4 finite numbers")
    pose = np.array(rows, dtype=np.float64)
    if not np.allclose(pose[3], [0, 0, 0, 1], atol=1e-4):
        raise entry.refusal("transform_matrix", "a list of rows, not columns, whose last is [0, 0, 0, 1]")
    rotation = pose[:3, :3]
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=ROTATION_TOLERANCE) or np.linalg.det(rotation) < 0:
        raise entry.refusal("transform_matrix", "a rotation and a translation, with no scale, shear or mirror")
    return pose


def _is_list_of_four(value: object) -> bool:
    return isinstance(value, list) and len(value) == 4


def _time(entry: _Entry) -> float | None:
    if "time" not in entry.fields:
        return None
    time = entry.number("time")
    if not 0 <= time <= 1:
        raise entry.refusal("time", "between 0 and 1, as a fraction of the whole sequence")
    return time
