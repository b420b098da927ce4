"""Turn what `run.log` takes as a picture into a PNG."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from toolkit.errors import ToolkitError

Pixels = NDArray[np.uint8]
_CHANNELS = (1, 3, 4)
_MOST_PIXELS = 2**25
# A network's output may overshoot its range by this much, and is clipped.
_OVERSHOOT = 0.1
# Values that stay below this, such as depths or class numbers, would be black if read as bytes.
_DARKEST_BYTES = 32
_GAP = 2


def is_picture(value: object) -> bool:
    """A list is one if all of its items are."""
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(
        isinstance(each, Image.Image) or (isinstance(each, torch.Tensor | np.ndarray) and each.ndim > 1)
        for each in items
    )


def as_png(name: str, value: Any, on_unclear_range: Callable[[str], None]) -> bytes:
    """A batch or a list becomes a grid. Unless `on_unclear_range` raises, such values are stretched to fit."""
    items = value if isinstance(value, list | tuple) else [value]
    batches = [_as_batch(name, each) for each in items]
    if (count := sum(math.prod(batch.shape[:3]) for batch in batches)) > _MOST_PIXELS:
        raise ToolkitError(f"The picture '{name}' has {count:,} pixels, and the most is {_MOST_PIXELS:,}. Log fewer.")
    tiles = [_as_image(each) for batch in _as_bytes(name, batches, on_unclear_range) for each in batch]
    _grid(tiles).save(content := io.BytesIO(), "PNG", compress_level=3)
    return content.getvalue()


def _as_batch(name: str, value: Any) -> NDArray[Any]:
    """With the axes picture, row, column and channel."""
    if isinstance(value, Image.Image):
        if value.mode.startswith("I;16"):
            array = (np.asarray(value) >> 8).astype(np.uint8)
        elif value.mode in ("L", "I", "F"):
            array = np.asarray(value)
        else:
            array = np.asarray(value.convert("RGBA" if value.has_transparency_data else "RGB"))
        if not array.size:
            raise ToolkitError(f"The picture '{name}' is empty. Log one that has pixels.")
        return np.atleast_3d(array)[None]
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)  # numpy has no bfloat16
    if value.dtype.kind not in "buif":
        raise ToolkitError(f"The picture '{name}' holds {value.dtype}, but must hold real numbers.")
    return _with_channels_last(name, np.asarray(value))


def _with_channels_last(name: str, array: NDArray[Any]) -> NDArray[Any]:
    found = f"run.log takes numbers, text and pictures, and '{name}' has the shape {array.shape}"
    if array.ndim == 2:
        readings = [array[None, :, :, None]]
    else:
        batch = array[None] if array.ndim == 3 else array
        readings = [np.moveaxis(batch, 1, -1), batch] if batch.ndim == 4 else []
    # A single row or column is far more likely to be a loss that was not reduced.
    readings = [each for each in readings if each.size and each.shape[3] in _CHANNELS and min(each.shape[1:3]) > 1]
    if len(readings) > 1:
        raise ToolkitError(f"{found}, so its channels could come first or last. Log it as a PIL image.")
    if not readings:
        raise ToolkitError(
            f"{found}. A picture is (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4 channels, and a batch is "
            "(N, C, H, W) or (N, H, W, C). Reduce any other array to a number, or write it to run.output_dir."
        )
    return readings[0]


def _as_bytes(name: str, batches: list[NDArray[Any]], on_unclear_range: Callable[[str], None]) -> list[Pixels]:
    """The pictures of one grid share a range, so that they can be compared."""
    numbers = {index: each.astype(np.float32) for index, each in enumerate(batches) if each.dtype != np.uint8}
    if not numbers:
        return batches
    black, white = _range(name, np.concatenate([each.ravel() for each in numbers.values()]), on_unclear_range)
    shares = {index: np.nan_to_num((each - black) / (white - black)).clip(0, 1) for index, each in numbers.items()}
    return [(255 * shares[i]).round().astype(np.uint8) if i in shares else each for i, each in enumerate(batches)]


def _range(name: str, values: NDArray[np.float32], on_unclear_range: Callable[[str], None]) -> tuple[float, float]:
    """The values of black and of white."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if finite.size < values.size:
        on_unclear_range(f"The picture '{name}' holds NaN or infinite values.")
    for black in (0, -1):
        if black - _OVERSHOOT <= low and high <= 1 + _OVERSHOOT:
            return black, 1
    if low >= -_OVERSHOOT and _DARKEST_BYTES <= high <= 255 + _OVERSHOOT:
        return 0, 255
    on_unclear_range(
        f"The picture '{name}' has values from {low:.3g} to {high:.3g}, so it is unclear which are black and white. "
        "They must run from 0 to 1, from -1 to 1, or from 0 to 255."
    )
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def _as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels))


def _grid(tiles: list[Image.Image]) -> Image.Image:
    if len(tiles) == 1:
        return tiles[0]
    columns = len(tiles) if len(tiles) <= 4 else math.ceil(math.sqrt(len(tiles)))
    width, height = (max(sizes) + _GAP for sizes in zip(*(tile.size for tile in tiles), strict=True))
    mode = max((tile.mode for tile in tiles), key=len)
    grid = Image.new(mode, (columns * width - _GAP, math.ceil(len(tiles) / columns) * height - _GAP), "white")
    for index, tile in enumerate(tiles):
        grid.paste(tile, (index % columns * width, index // columns * height))
    return grid
