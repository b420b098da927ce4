"""Render whole pictures on white: to score them, to save them, or as an animation."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

import toolkit
from toolkit.experiments.nerf import pictures
from toolkit.experiments.nerf.cameras import Rays


class Shot(NamedTuple):
    """All that it takes to render one picture."""

    rays: Rays  # row by row
    moment: Any  # what the model takes after the rays: a time, or a skeleton's pose
    height: int
    width: int


class Views(Protocol):
    """Shots with their ground truth."""

    @property
    def name(self) -> str: ...
    def __len__(self) -> int: ...
    def shot(self, index: int, /) -> Shot: ...
    def rgba(self, index: int, /) -> Tensor: ...


class Evaluator:
    """Every rank must make the same calls: all share the rendering, and the main one writes the files."""

    def __init__(self, run: toolkit.Run, model: nn.Module, chunk_size: int) -> None:
        self._run = run
        self._model = model
        self._chunk_size = chunk_size

    def score(self, views: Views, folder: Path | None = None) -> dict[str, float]:
        """The mean PSNR. With a folder, also write each picture there, left of its ground truth."""
        scores = []
        for index in range(len(views)):
            picture = self._render(views.shot(index))
            truth = pictures.over_background(views.rgba(index), picture.new_ones(3))
            scores.append(pictures.psnr(picture, truth))
            if folder is not None and self._run.is_main:
                pictures.write_picture(folder / f"{index:03d}.png", torch.cat([picture, truth], dim=1))
        return {f"{views.name}/psnr": fmean(scores)}

    def write_pictures(self, shots: Iterable[Shot], folder: Path | None = None, animation: Path | None = None) -> None:
        """Write the shots into a folder, as the frames of an animation, or both."""
        frames = []
        for index, shot in enumerate(shots):
            picture = self._render(shot)
            if folder is not None and self._run.is_main:
                pictures.write_picture(folder / f"{index:03d}.png", picture)
            if animation is not None and self._run.is_main:
                frames.append(pictures.to_image(picture))
        if animation is not None and frames:
            pictures.write_animation(animation, frames)

    def _render(self, shot: Shot) -> Tensor:
        def colours_of(chunk: tuple[Rays, Any]) -> Tensor:
            rays, moment = chunk
            colours: Tensor = self._model(rays, moment, rays.origins.new_ones(3), jitter=False).fine
            return colours

        # Chunks are cut by size, never by rank count: a matmul's last bits can depend on its number of rows.
        chunks = [(rays, shot.moment) for rays in shot.rays.cast(torch.get_default_dtype()).split(self._chunk_size)]
        return torch.cat(self._run.map(colours_of, chunks)).cpu().view(shot.height, shot.width, 3)
