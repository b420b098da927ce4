"""Choose some of each run's pictures, and shrink them to lie in the page."""

import base64
import io
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path, PurePath

from PIL import Image

from toolkit.record.folder import RunFolder
from toolkit.record.logged_pictures import PICTURES, LoggedPictures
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


# A logged picture's name and step, or a written one's path and None.
Key = tuple[str, int | None]


def choose_pictures(folder: RunFolder, most: int) -> tuple[dict[Key, Picture], int]:
    """Up to `most` pictures, and how many the run has. Each logged name gets its turn, and each folder of output/."""
    series: dict[str | PurePath, list[tuple[Key, Path]]] = {}
    folder.part(PICTURES)  # which fetches those of a stored run
    for step, name, path in LoggedPictures(folder.path).from_step(0):
        series.setdefault(name, []).append(((name, step), path))
    for name, path in pictures_of(folder):
        series.setdefault(PurePath(name).parent, []).append(((name, None), path))
    orders = (_spread(each) if isinstance(name, str) else each[::-1] for name, each in series.items())
    in_turn = filter(None, chain.from_iterable(zip_longest(*orders)))
    readable = ((key, picture) for key, path in in_turn if (picture := _embed(path)))
    return dict(islice(readable, most)), sum(map(len, series.values()))


def _spread(items: list[tuple[Key, Path]]) -> list[tuple[Key, Path]]:
    """The last, the first, and then those between them ever more densely, so that a few show all of the training."""
    last = len(items) - 1
    between = (last * part // 2**depth for depth in range(last.bit_length() + 1) for part in range(1, 2**depth, 2))
    return [items[index] for index in dict.fromkeys([last, 0, *between])]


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
