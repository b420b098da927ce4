"""A scene with one `transforms.json`, which need state neither its splits nor its depths."""

from dataclasses import replace

import numpy as np

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_dyn.transforms import Frame, Transforms, relative_path
from toolkit.experiments.notices import notify

# As LLFF and mip-NeRF 360 do.
_HELD_OUT_EVERY = 8
# NeRF-synthetic's cameras stand 4 from the centre, and see from 2 to 6.
_NEAR_SHARE, _FAR_SHARE = 0.5, 1.5
# Axes that differ by less than about six degrees do not tell where they meet.
_LEAST_SPREAD = 0.01


def split_capture(whole: Transforms) -> dict[str, Transforms]:
    if not whole.document.fields.keys() & {"near", "far"}:
        whole = _centred(whole)
    frames = sorted(whole.frames, key=lambda frame: frame.image)
    train, val, test = (_listed(whole, f"{name}_filenames") for name in ("train", "val", "test"))
    rule = "as the file lists them" if train or val or test else f"every {_HELD_OUT_EVERY}th by name, from the first"
    val = val or test or (_without(frames, train) if train else frames[::_HELD_OUT_EVERY])
    train = train or _without(frames, val + test)
    if not (train and val):
        raise ToolkitError(f"{whole.path} needs a frame to train on and another to validate on. Add frames.")
    testing = f"{len(test)} to test" if test else "test on those too"
    notify(f"{whole.path}: {len(train)} frames to train, {len(val)} to validate ({rule}), and {testing}.")
    return {name: replace(whole, frames=each) for name, each in (("train", train), ("val", val), ("test", test or val))}


def _listed(whole: Transforms, key: str) -> list[Frame]:
    names = whole.document.fields.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise whole.document.refusal(key, "a list of the frames' file paths")
    written = (relative_path(entry["file_path"]) for entry in whole.document.fields["frames"])
    by_path = dict(zip(written, whole.frames, strict=True))
    if unknown := [name for name in names if relative_path(name) not in by_path]:
        raise ToolkitError(f"{whole.path}: '{key}' lists {unknown[0]}, which is no frame's file_path. Correct it.")
    return [by_path[relative_path(name)] for name in names]


def _without(frames: list[Frame], taken: list[Frame]) -> list[Frame]:
    images = {frame.image for frame in taken}
    return [frame for frame in frames if frame.image not in images]


def _centred(whole: Transforms) -> Transforms:
    """A capture has any origin and scale. Its subject lies at the point that is nearest to all the cameras' axes."""
    poses = np.stack([frame.pose for frame in whole.frames])
    origins, axes = poses[:, :3, 3], -poses[:, :3, 2]
    across = np.eye(3) - axes[:, :, None] * axes[:, None, :]
    if np.linalg.eigvalsh(across.mean(axis=0))[0] > _LEAST_SPREAD:
        # Rounded, since the last bits of a solver depend on the machine.
        centre = np.linalg.solve(across.sum(axis=0), (across * origins[:, None, :]).sum(axis=(0, 2))).round(6)
        depths = ((centre - origins) * axes).sum(axis=1)
        if np.median(depths) > 0:
            near, far = float(_NEAR_SHARE * depths[depths > 0].min()), float(_FAR_SHARE * depths.max())
            notify(f"{whole.path}: by where its cameras look, 'near' is {near:.3g} and 'far' is {far:.3g}.")
            return replace(whole, near=near, far=far, centre=centre.tolist())
    notify(
        f"The cameras of {whole.path} look at no common point, so only depths from {whole.near:g} to {whole.far:g} "
        "are rendered. If the scene lies elsewhere, add 'near' and 'far' to the file."
    )
    return whole
