"""The files of a text corpus, and their lines."""

import re
from collections.abc import Iterator
from pathlib import Path

from toolkit import ToolkitError
from toolkit.experiments.notices import notify

_NOT_DATA = (".", "readme", "license", "licence")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def text_files(root: Path, suffixes: tuple[str, ...], fallback: str, wanted: str) -> list[Path]:
    """`root` itself, or the files in it. `wanted` says in a message what such a file is.

    Files with the suffix `fallback` count only where there are no others, beside which they often describe the data.
    """
    if not root.exists():
        raise ToolkitError(f"data.root is '{root}', which does not exist. Check the path; it counts from {Path.cwd()}.")
    found = (
        [path for path in root.iterdir() if not path.name.lower().startswith(_NOT_DATA)] if root.is_dir() else [root]
    )
    files, others = (
        sorted(path for path in found if path.suffix.lower() in each and path.is_file())
        for each in (suffixes, [fallback])
    )
    if not (files or others):
        raise ToolkitError(f"data.root is '{root}', but must be {wanted}, or a folder of them.")
    if files and others:
        notify(f"The {fallback} files in {root}, such as {others[0].name}, are left out, since it has {files[0].name}.")
    return files or others


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number, and with its line break as a line feed."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if _NOT_TEXT.search(line):
                    raise ToolkitError(f"{path}, line {number}, is not UTF-8 text. Save the file as UTF-8.")
                yield number, line.lstrip("\ufeff")  # joined files have byte order marks in the middle
    except OSError as error:
        raise ToolkitError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
