"""Parse and check one `transforms*.json`, as NeRF-synthetic, D-NeRF, instant-ngp and nerfstudio write it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_dyn.intrinsics import Intrinsics, read_intrinsics
from toolkit.experiments.nerf.json_entries import Entry, read_json
from toolkit.experiments.notices import notify


@dataclass(frozen=True)
class Frame:
    image: Path
    pose: NDArray[np.float64]
    time: float | None
    intrinsics: Intrinsics


@dataclass(frozen=True)
class Transforms:
    path: Path
    document: Entry
    near: float
    far: float
    frames: list[Frame]
    centre: Sequence[float] = (0.0, 0.0, 0.0)

    @property
    def has_times(self) -> bool:
        return self.frames[0].time is not None


def read_transforms(path: Path, *, default_near: float, default_far: float) -> Transforms:
    if not path.exists():
        raise ToolkitError(
            f"{path} is missing. A scene needs one transforms.json, or else transforms_train.json, transforms_val.json "
            "and, for its test split, transforms_test.json. Add the file, or point data.root at the folder that has it."
        )
    document = read_json(path)
    near, far = document.number("near", default_near), document.number("far", default_far)
    if not 0 <= near < far:
        raise ToolkitError(f"{path}: 'near' is {near} and 'far' is {far}, but 0 <= near < far must hold. Correct them.")

    listed = document.value("frames")
    if not isinstance(listed, list) or not listed:
        raise document.refusal("frames", "a list of at least one frame")
    entries = [Entry(entry, f"{path}, frames[{index}]") for index, entry in enumerate(listed)]
    frames = [
        Frame(
            _image(entry, path.parent),
            entry.rigid_motion("transform_matrix"),
            _time(entry),
            read_intrinsics(entry, document),
        )
        for entry in entries
    ]
    if any("mask_path" in entry.fields for entry in entries):
        notify(f"The masks that {path} names are not used: every pixel is trained on.")
    untimed = [entry for entry in entries if "time" not in entry.fields]
    if 0 < len(untimed) < len(entries):
        raise ToolkitError(f"{untimed[0].place} has no 'time', but other frames do. Give every frame a time, or none.")
    return Transforms(path, document, near, far, frames)


def relative_path(written: str) -> Path:
    return Path(os.path.normpath(written.replace("\\", "/")))


def _image(entry: Entry, root: Path) -> Path:
    written = entry.value("file_path")
    if not isinstance(written, str) or not written:
        raise entry.refusal("file_path", "an image's path, such as './train/r_0'")
    relative = relative_path(written)
    if relative.is_absolute() or ".." in relative.parts:
        raise entry.refusal("file_path", "a relative path inside the scene's folder, since only that is hashed")
    # Not `with_suffix`: a name such as `frame.001` has no extension to replace.
    candidates = [root / f"{relative}{suffix}" for suffix in ("", ".png", ".jpg", ".jpeg")]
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
