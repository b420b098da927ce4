"""The pictures that a run wrote to output/."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from toolkit.record.fetching import fetch
from toolkit.record.folder import RunFolder

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
# Where `toolkit eval` and `toolkit predict` write.
_LATER_COMMANDS = re.compile(r"(eval|predict)-step\d+(-\d+)?")


def pictures_of(folder: RunFolder, training_only: bool = False) -> Iterator[tuple[str, Path]]:
    """Each picture's name below output/, and its path. Links are left out: their targets are no part of the run."""
    output = fetch(folder.path / "output", lambda name: name.lower().endswith(SUFFIXES))
    for parent, children, files in os.walk(output):
        here = Path(parent)
        skip_later = training_only and here == output
        children[:] = sorted(name for name in children if not (skip_later and _LATER_COMMANDS.fullmatch(name)))
        for name in sorted(files):
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                path = here / name
                if path.is_file() and not path.is_symlink():
                    yield os.fsencode(path.relative_to(output)).decode(errors="replace"), path
