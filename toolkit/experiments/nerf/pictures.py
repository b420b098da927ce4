"""Read, score and write pictures. In memory they are [height, width, channels]: RGBA bytes, or RGB floats in [0, 1]."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from toolkit import ToolkitError

# Keeps the score of a perfect picture finite, at 100 dB.
SMALLEST_ERROR = 1e-10
ANIMATION_FRAME_MS = 80


def read_rgba(path: Path, downscale: int = 1) -> Tensor:
    """Any image as RGBA bytes with straight alpha, each the average of a square of `downscale` pixels a side."""
    try:
        with Image.open(path) as stored:
            # Pillow would clip 16-bit grey to 255 rather than scale it.
            is_deep = stored.mode.startswith("I")
            image = (Image.fromarray((np.asarray(stored) >> 8).astype(np.uint8)) if is_deep else stored).convert("RGBA")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ToolkitError(f"{path} is not a readable image ({error}). Restore it, or remove its frame.") from error
    if image.width % downscale or image.height % downscale:
        raise ToolkitError(
            f"{path} is {image.width}x{image.height}, which data.downscale={downscale} does not divide. "
            "Choose a divisor of both sides."
        )
    # `reduce` weights colours by alpha, so those of transparent pixels do not bleed in.
    return torch.from_numpy(np.array(image.reduce(downscale)))


def over_background(rgba: Tensor, background: Tensor) -> Tensor:
    """Lay RGBA bytes over a background, whose dtype the result takes."""
    scaled = rgba.to(background.dtype) / 255
    alpha = scaled[..., 3:]
    return scaled[..., :3] * alpha + background * (1 - alpha)


def psnr(picture: Tensor, truth: Tensor) -> float:
    """Peak signal-to-noise ratio in dB."""
    error = (picture.double() - truth.double()).square().mean()
    return -10 * math.log10(error.clamp(min=SMALLEST_ERROR).item())


def to_image(picture: Tensor) -> Image.Image:
    return Image.fromarray((picture.clamp(0, 1) * 255).round().to("cpu", torch.uint8).numpy())


def write_picture(path: Path, picture: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    to_image(picture).save(path)


def write_animation(path: Path, images: Sequence[Image.Image]) -> None:
    """Write an endlessly looping GIF."""
    path.parent.mkdir(parents=True, exist_ok=True)
    images[0].save(path, save_all=True, append_images=images[1:], duration=ANIMATION_FRAME_MS, loop=0)
