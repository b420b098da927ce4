"""Film the default figure, and store it in TAVA's animal format."""

import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit.experiments.mipnerf_pose import figure
from toolkit.experiments.mipnerf_pose.camera_file import CalibratedCamera
from toolkit.experiments.nerf.cameras import focal_length, orbit_pose
from toolkit.experiments.nerf.folders import ensure_folder
from toolkit.experiments.nerf.pictures import to_image

IMAGE_SIZE = 64
SUPERSAMPLING = 2
FIELD_OF_VIEW = 0.62
CAMERA_IDS = ("cam_0", "cam_1")
CAMERA_DISTANCE = 4.0
ELEVATIONS = (-0.2, 0.9)
SIDE_VIEW = (-1.0, 0.3)


class Action(NamedTuple):
    name: str
    splits: Sequence[str]  # of each frame
    vigour: float  # swings, as a multiple of the usual
    is_film: bool  # one smooth cycle before a fixed camera, rather than unrelated poses and cameras


ACTIONS = (
    Action("fidget", ["train"] * 80 + ["val_ind"] * 10, vigour=1.0, is_film=False),
    Action("thrash", ["val_ood"] * 10, vigour=1.25, is_film=False),
    Action("dance", ["test"] * 16, vigour=1.0, is_film=True),
)


def ensure_subject(root: Path, actions: Sequence[Action] = ACTIONS, size: int = IMAGE_SIZE) -> None:
    """Write the subject unless `root` exists. It appears whole or not at all, and is the same for every seed."""

    def write(folder: Path) -> None:
        (folder / "splits").mkdir()
        for action in actions:
            _write_action(folder / action.name, action, size)
            for frame, split in enumerate(action.splits):
                with (folder / "splits" / f"{split}.txt").open("a", encoding="utf-8") as lines:
                    lines.write(f"{action.name} {frame}\n")

    ensure_folder(root, write)


def _write_action(folder: Path, action: Action, size: int) -> None:
    generator = random.Random(f"figure/{action.name}")
    frames, cameras = [], {}
    phases = _random_phases(generator)
    for frame in range(len(action.splits)):
        phases = phases + math.tau / len(action.splits) if action.is_film else _random_phases(generator)
        frames.append(figure.bone_matrices(action.vigour * phases.sin()))
        described = cameras[str(frame)] = dict[str, object]()
        for name in CAMERA_IDS:
            angles = SIDE_VIEW if action.is_film else (generator.uniform(0, math.tau), generator.uniform(*ELEVATIONS))
            fine = _camera(*angles, size * SUPERSAMPLING)
            _photograph(fine, frames[-1], size, folder / "image" / name / f"{frame:08d}.png")
            camera = fine.downscaled(SUPERSAMPLING)
            described[name] = {"intrin": camera.intrinsics.tolist(), "extrin": camera.extrinsics.tolist()}
    (folder / "camera.json").write_text(json.dumps(cameras), encoding="utf-8")
    _write_motion(folder / "meta_data.npz", figure.bone_matrices(torch.zeros_like(phases)), torch.stack(frames))


def _random_phases(generator: random.Random) -> Tensor:
    return torch.tensor([[generator.uniform(0, math.tau) for _ in range(2)] for _ in figure.LIMBS], dtype=torch.float64)


def _camera(azimuth: float, elevation: float, side: int) -> CalibratedCamera:
    pose, focal = orbit_pose(azimuth, elevation, CAMERA_DISTANCE), focal_length(side, FIELD_OF_VIEW)
    pose[:, 1:3] *= -1  # from OpenGL's axes to OpenCV's
    return CalibratedCamera(pose.new_tensor([[focal, 0, side / 2], [0, focal, side / 2], [0, 0, 1]]), pose.inverse())


def _photograph(camera: CalibratedCamera, matrices: Tensor, size: int, path: Path) -> None:
    side = size * SUPERSAMPLING
    rgba = figure.trace(camera.rays(torch.arange(side * side), side), matrices)
    path.parent.mkdir(parents=True, exist_ok=True)
    to_image(rgba.view(side, side, 4)).reduce(SUPERSAMPLING).save(path)


def _write_motion(path: Path, rest: Tensor, posed: Tensor) -> None:
    # The figure has no mesh. Each bone's tail stands as a vertex, to carry the weight that marks the bone as used.
    rest_tails, pose_tails = figure.bone_tails(rest).numpy(), figure.bone_tails(posed).numpy()
    np.savez(
        path,
        rest_matrixs=rest.numpy(),
        rest_tails=rest_tails,
        pose_matrixs=posed.numpy(),
        pose_tails=pose_tails,
        lbs_weights=np.eye(len(rest)),
        rest_verts=rest_tails,
        pose_verts=pose_tails,
        faces=np.zeros((0, 3), dtype=np.int64),
    )
