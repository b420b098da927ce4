"""An action's `meta_data.npz`: the skeleton at rest and in each frame."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from torch import Tensor

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_pose.skeleton import Pose, make_pose

# The arrays that are read. A named axis has one length in all of them.
SHAPES: dict[str, tuple[str | int, ...]] = {
    "rest_matrixs": ("bones", 4, 4),
    "rest_tails": ("bones", 3),
    "pose_matrixs": ("frames", "bones", 4, 4),
    "pose_tails": ("frames", "bones", 3),
    "lbs_weights": ("vertices", "bones"),
}
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Motion:
    """Only the bones that move some vertex; the rest are a rig's controls. All in float64."""

    path: Path
    rest_matrices: Tensor
    rest_tails: Tensor
    matrices: Tensor
    tails: Tensor

    def pose(self, frame: int) -> Pose:
        return make_pose(self.matrices[frame], self.tails[frame], self.rest_matrices, self.rest_tails)

    @property
    def skeleton(self) -> list[list[float]]:
        """Each bone's matrix and tail at rest, in one row."""
        return torch.cat([self.rest_matrices.flatten(1), self.rest_tails], dim=1).tolist()

    def require_skeleton(self, skeleton: list[list[float]], owner: str) -> None:
        if len(skeleton) != len(self.rest_tails) or not np.allclose(self.skeleton, skeleton, atol=TOLERANCE):
            raise ToolkitError(
                f"{self.path} rests its {len(self.rest_tails)} weighted bones otherwise than {owner} does its "
                f"{len(skeleton)}. All actions share one skeleton: export them from the same rig."
            )


def read_motion(path: Path) -> Motion:
    arrays = _read_arrays(path)
    kept = (arrays["lbs_weights"] > 0).any(dim=0)
    if not kept.any():
        raise ToolkitError(f"{path}: 'lbs_weights' must give some bone a weight above 0. Export the skin's weights.")
    rest_matrices, matrices = arrays["rest_matrixs"][kept], arrays["pose_matrixs"][:, kept]
    for key, stack in (("rest_matrixs", rest_matrices), ("pose_matrixs", matrices)):
        is_affine = stack[..., 3, :].allclose(stack.new_tensor([0, 0, 0, 1]), atol=TOLERANCE)
        if not is_affine or (np.linalg.matrix_rank(stack.numpy()) < 4).any():
            raise ToolkitError(
                f"{path}: each matrix of '{key}' must be invertible and have the last row [0, 0, 0, 1]. "
                "Export bone-to-world matrices, and transpose them if the translation is in the last row."
            )
    return Motion(path, rest_matrices, arrays["rest_tails"][kept], matrices, arrays["pose_tails"][:, kept])


def _read_arrays(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            stored = {key: np.asarray(archive[key]) for key in SHAPES if key in archive}
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise ToolkitError(
            f"{path} is not readable as an archive of arrays ({error}). Restore it, or write it with numpy.savez."
        ) from error
    lengths: dict[str | int, int] = {}
    for key, axes in SHAPES.items():
        if key not in stored:
            raise ToolkitError(f"{path} has no '{key}', which the format requires under that very spelling. Add it.")
        array = stored[key]
        if array.ndim == len(axes):
            lengths = {axis: n for axis, n in zip(axes, array.shape, strict=True) if isinstance(axis, str)} | lengths
        if (expected := tuple(lengths.get(axis, axis) for axis in axes)) != array.shape:
            raise ToolkitError(
                f"{path}: '{key}' has the shape {list(array.shape)}, but must have {list(expected)}, as "
                f"[{', '.join(map(str, axes))}]. Export it again."
            )
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ToolkitError(f"{path}: '{key}' must hold only finite numbers. Export it again.")
    return {key: torch.from_numpy(array.astype(np.float64)) for key, array in stored.items()}
