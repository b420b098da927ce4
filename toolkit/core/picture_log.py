"""Pick out the pictures among what is logged."""

from functools import partial
from typing import Any

from toolkit.core.context import Context
from toolkit.errors import ToolkitError


class PictureLog:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._seen: set[str] = set()
        self._mentioned: set[str] = set()

    def split(self, named: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
        """All that is no picture and, on rank 0, each picture as a PNG."""
        candidates = [name for name, value in named.items() if not _is_plain(value)]
        if not candidates:
            return named, {}
        from toolkit.core.png import as_png, is_picture  # most runs have no use for PIL

        names = [name for name in candidates if is_picture(named[name])]
        own = [] if self._context.world.rank else names
        pngs = {name: as_png(name, named[name], partial(self._on_unclear_range, name)) for name in own}
        self._seen.update(names)
        return {name: value for name, value in named.items() if name not in names}, pngs

    def _on_unclear_range(self, name: str, finding: str) -> None:
        """In a name's first picture it is a slip in the program. Later it is the data, and not worth the run."""
        job = self._context.job
        if not (name in self._seen or job.checkpoint or job.replay):
            raise ToolkitError(f"{finding} Scale or clamp it, or log it as uint8 or as a PIL image.")
        if name not in self._mentioned:
            self._mentioned.add(name)
            self._context.notify(f"{finding} It is scaled to fit, and NaN is black.")


def _is_plain(value: object) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(value, float | int | str | None) or (shape is not None and all(size == 1 for size in shape))
