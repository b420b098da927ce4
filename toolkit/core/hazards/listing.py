"""List folders in sorted order. A file system's own order differs between two copies of one folder."""

import os
import posix
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from toolkit.system.cpython import replace_scandir


def sort_listings() -> None:
    """`os.walk`, `glob`, `shutil` and `pathlib` all go through these two functions."""
    vars(os)["listdir"] = listdir
    replace_scandir(scandir)
    os.supports_fd.update((listdir, scandir))


def listdir(path: Any = None) -> list[Any]:
    return sorted(posix.listdir(path))


def scandir(path: Any = None) -> "_Entries":
    with posix.scandir(path) as entries:
        return _Entries(sorted(entries, key=attrgetter("name")))


class _Entries(Iterator[os.DirEntry[Any]]):
    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self._rest = iter(entries)

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._rest)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._rest = iter(())
