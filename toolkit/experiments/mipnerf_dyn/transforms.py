"""Parse and check one `transforms_*.json` of a NeRF-synthetic or D-NeRF folder."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolkit import ToolkitError
from toolkit.experiments.nerf.json_entries import Entry, read_json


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
    if not path.exists():
        raise ToolkitError(
            f"{path} is missing. A scene needs transforms_train.json and transforms_val.json, and "
            "transforms_test.json for its test split. Add the file, or point data.root at the folder that has it."
        )
    document = read_json(path)
    field_of_view = document.number("camera_angle_x")
    if not 0 < field_of_view < math.pi:
        raise document.refusal("camera_angle_x", "the horizontal field of view in radians, between 0 and pi")
    near, far = document.number("near", default_near), document.number("far", default_far)
    if not 0 <= near < far:
        raise ToolkitError(f"{path}: 'near' is {near} and 'far' is {far}, but 0 <= near < far must hold. Correct them.")

    listed = document.value("frames")
    if not isinstance(listed, list) or not listed:
        raise document.refusal("frames", "a list of at least one frame")
    entries = [Entry(entry, f"{path}, frames[{index}]") for index, entry in enumerate(listed)]
    frames = [
        Frame(_image(entry, path.parent), entry.rigid_motion("transform_matrix"), _time(entry)) for entry in entries
    ]
    untimed = [entry for entry in entries if "time" not in entry.fields]
    if 0 < len(untimed) < len(entries):
        raise ToolkitError(f"{untimed[0].place} has no 'time', but other frames do. Give every frame a time, or none.")
    return Transforms(path, field_of_view, near, far, frames)


def _image(entry: Entry, root: Path) -> Path:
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


def _time(entry: Entry) -> float | None:
    if "time" not in entry.fields:
        return None
    time = entry.number("time")
    if not 0 <= time <= 1:
        raise entry.refusal("time", "between 0 and 1, as a fraction of the whole sequence")
    return time
