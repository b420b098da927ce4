"""Choose some of each run's pictures, and shrink them to lie in the page."""

import base64
import io
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path, PurePath

from PIL import Image

from toolkit.record.folder import RunFolder
from toolkit.record.pictures import pictures_of

_LONGEST_SIDE = 720
_LARGEST_KEPT, _LARGEST_ANIMATION = 60_000, 1_000_000
_SHOWN_BY_BROWSERS = ("PNG", "JPEG", "GIF", "WEBP")


@dataclass(frozen=True)
class Picture:
    uri: str
    # The original's.
    width: int
    height: int


def choose_pictures(folder: RunFolder, most: int) -> tuple[dict[str, Picture], int]:
    """Up to `most` pictures by name, and how many the run has. Each folder gets its turn, last name first."""
    by_folder: dict[PurePath, list[tuple[str, Path]]] = {}
    for name, path in pictures_of(folder):
        by_folder.setdefault(PurePath(name).parent, []).append((name, path))
    in_turn = filter(None, chain.from_iterable(zip_longest(*map(reversed, by_folder.values()))))
    readable = ((name, picture) for name, path in in_turn if (picture := _embed(path)))
    return dict(islice(readable, most)), sum(map(len, by_folder.values()))


def _embed(path: Path) -> Picture | None:
    try:
        with Image.open(path, formats=_SHOWN_BY_BROWSERS) as image:
            image.load()
            limit = _LARGEST_ANIMATION if getattr(image, "is_animated", False) else _LARGEST_KEPT
            if path.stat().st_size <= limit:
                kind, content = image.get_format_mimetype(), path.read_bytes()
            else:
                kind, content = _shrink(image)
            return Picture(f"data:{kind};base64,{base64.b64encode(content).decode()}", *image.size)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # half written, or no picture
        return None


def _shrink(image: Image.Image) -> tuple[str, bytes]:
    if image.mode.startswith("I"):  # 16 bits, such as a depth map: a plain conversion would clip it to white
        image = image.convert("I").point(lambda value: value / 257)
    small = image.convert("RGBA")
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    flat = Image.new("RGB", small.size, "white")
    flat.paste(small, mask=small)
    flat.save(content := io.BytesIO(), "JPEG", quality=85)
    return "image/jpeg", content.getvalue()
