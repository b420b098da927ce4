"""Render whole pictures on white: to score them, to save them, or as an animation."""

import math
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

import toolkit
from toolkit.experiments.mipnerf_dyn.scene import Split
from toolkit.experiments.nerf import pictures
from toolkit.experiments.nerf.cameras import Camera, Rays, turn_about_z


class Evaluator:
    """Every rank must make the same calls: all share the rendering, and the main one writes the files."""

    def __init__(self, run: toolkit.Run, model: nn.Module, chunk_size: int) -> None:
        self._run = run
        self._model = model
        self._chunk_size = chunk_size

    def score(self, split: Split, folder: Path | None = None) -> dict[str, float]:
        """The split's mean PSNR. With a folder, also write each picture there, left of its ground truth."""
        scores = []
        for frame in range(len(split)):
            picture = self._render(split.camera, split.poses[frame], float(split.times[frame]))
            truth = pictures.over_background(split.rgba(frame), picture.new_ones(3))
            scores.append(pictures.psnr(picture, truth))
            if folder is not None and self._run.is_main:
                pictures.write_picture(folder / f"{frame:03d}.png", torch.cat([picture, truth], dim=1))
        return {f"{split.name}/psnr": fmean(scores)}

    def write_views(self, split: Split, folder: Path) -> None:
        for frame in range(len(split)):
            picture = self._render(split.camera, split.poses[frame], float(split.times[frame]))
            if self._run.is_main:
                pictures.write_picture(folder / f"{frame:03d}.png", picture)

    def write_animation(self, split: Split, path: Path, frames: int, *, scene_moves: bool) -> None:
        """The split's first camera watches a moving scene from start to end, or circles a static one."""
        images = []
        for frame in range(frames):
            if scene_moves:
                picture = self._render(split.camera, split.poses[0], frame / max(frames - 1, 1))
            else:
                picture = self._render(split.camera, turn_about_z(split.poses[0], math.tau * frame / frames), 0.0)
            if self._run.is_main:
                images.append(pictures.to_image(picture))
        if images:
            pictures.write_animation(path, images)

    def _render(self, camera: Camera, pose: Tensor, time: float) -> Tensor:
        def colours_of(rays: Rays) -> Tensor:
            times, white = torch.full_like(rays.near, time), rays.origins.new_ones(3)
            colours: Tensor = self._model(rays, times, white, jitter=False).fine
            return colours

        # Chunks are cut by size, never by rank count: a matmul's last bits can depend on its number of rows.
        chunks = camera.image_rays(pose).cast(torch.get_default_dtype()).split(self._chunk_size)
        return torch.cat(self._run.map(colours_of, chunks)).cpu().view(camera.height, camera.width, 3)
