"""The default scene, ray-traced into D-NeRF's format: a red, a green and a blue sphere that bob up and down."""

import json
import math
import random
from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from toolkit.experiments.nerf.cameras import Camera, focal_length, orbit_pose
from toolkit.experiments.nerf.folders import ensure_folder
from toolkit.experiments.nerf.pictures import to_image

FRAME_COUNTS = {"train": 100, "val": 10, "test": 10}
IMAGE_SIZE = 64
SUPERSAMPLING = 2
FIELD_OF_VIEW = 0.6911
CAMERA_DISTANCE = 4.0
ELEVATIONS = (0.15, 1.15)

SPHERE_RADIUS = 0.45
RING_RADIUS = 0.7
BOB_HEIGHT = 0.5
COLOURS = ((0.9, 0.15, 0.15), (0.15, 0.8, 0.2), (0.15, 0.3, 0.9))
TOWARDS_LIGHT = (0.36, 0.48, 0.8)
AMBIENT_LIGHT = 0.35


def ensure_scene(root: Path, frame_counts: Mapping[str, int] = FRAME_COUNTS, size: int = IMAGE_SIZE) -> None:
    """Write the scene unless `root` exists. It appears whole or not at all, and is the same for every seed."""

    def write(folder: Path) -> None:
        for split, count in frame_counts.items():
            _write_split(folder, split, count, size)

    ensure_folder(root, write)


def sphere_centres(time: float) -> list[tuple[float, float, float]]:
    angles = (math.tau * index / len(COLOURS) for index in range(len(COLOURS)))
    return [
        (RING_RADIUS * math.cos(angle), RING_RADIUS * math.sin(angle), BOB_HEIGHT * math.sin(math.tau * time + angle))
        for angle in angles
    ]


def photograph(pose: Tensor, time: float, size: int) -> Image.Image:
    """The scene as a square RGBA image."""
    side = size * SUPERSAMPLING
    rays = Camera.pinhole(side, side, focal_length(side, FIELD_OF_VIEW), near=0, far=math.inf).image_rays(pose)
    directions = torch.nn.functional.normalize(rays.directions, dim=-1)
    nearest = torch.full_like(directions[:, 0], math.inf)
    rgba = directions.new_zeros(len(directions), 4)
    for centre, colour in zip(sphere_centres(time), COLOURS, strict=True):
        to_centre = pose.new_tensor(centre) - pose[:3, 3]
        closest_approach = (directions * to_centre).sum(dim=-1)
        half_chord2 = SPHERE_RADIUS**2 - to_centre.square().sum() + closest_approach.square()
        distance = closest_approach - half_chord2.clamp(min=0).sqrt()
        hit = ((half_chord2 > 0) & (distance < nearest)).nonzero().squeeze(-1)
        normals = (distance[hit, None] * directions[hit] - to_centre) / SPHERE_RADIUS
        sunlight = (normals * pose.new_tensor(TOWARDS_LIGHT)).sum(dim=-1, keepdim=True).clamp(min=0)
        rgba[hit, :3] = pose.new_tensor(colour) * (AMBIENT_LIGHT + (1 - AMBIENT_LIGHT) * sunlight)
        rgba[hit, 3] = 1
        nearest[hit] = distance[hit]
    return to_image(rgba.view(side, side, 4)).reduce(SUPERSAMPLING)


def _write_split(root: Path, split: str, count: int, size: int) -> None:
    (root / split).mkdir(parents=True)
    generator = random.Random(f"spheres/{split}")
    frames = []
    for index in range(count):
        # Training spans [0, 1]; the other splits fall between its times.
        time = index / max(count - 1, 1) if split == "train" else (index + generator.random()) / count
        pose = orbit_pose(generator.uniform(0, math.tau), generator.uniform(*ELEVATIONS), CAMERA_DISTANCE)
        name = f"{split}/r_{index:03d}"
        photograph(pose, time, size).save(root / f"{name}.png")
        frames.append({"file_path": f"./{name}", "time": time, "transform_matrix": pose.tolist()})
    document = {"camera_angle_x": FIELD_OF_VIEW, "frames": frames}
    (root / f"transforms_{split}.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
