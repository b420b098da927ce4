"""Hash many files quickly, and none again that has not changed."""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH116

import hashlib
import math
import os
import stat
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from pathlib import Path
from typing import TypedDict

from toolkit.record.folder import is_run_folder
from toolkit.record.provenance.places import stamp_of

_HASHING_THREADS = 8
_SMALL = 2**16
_SECONDS_TO_TRY, _SECONDS_FOR_A_QUICK_FILE = 0.05, 1e-4


class FileHash(TypedDict):
    # Empty if the content that the run read was gone before it could be hashed.
    sha256: str
    # Size, inode and the times of the last write and change. While they stand, the file is not read again.
    stamp: list[int]


def hash_all(wanted: list[tuple[str, str, FileHash | None]]) -> dict[str, FileHash]:
    """For each name, path and earlier hash, the present hash. Leaves out what is no readable file."""
    found: dict[str, FileHash] = {}

    def hash_one(name: str, path: str, known: FileHash | None, largest: float = math.inf) -> bool:
        """False if it is too large."""
        try:
            stamp = list(stamp_of(status := os.stat(path)))
            if known and known["stamp"] == stamp:
                found[name] = known
            elif status.st_size > largest:
                return False
            elif stat.S_ISREG(status.st_mode):
                found[name] = {"sha256": _sha256(path), "stamp": stamp}
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        return True

    # Threads pay only for large files and slow disks. With small, cached files they would fight for the GIL.
    left, deadline = [], time.monotonic() + _SECONDS_TO_TRY
    for each in wanted:
        deadline += _SECONDS_FOR_A_QUICK_FILE
        if time.monotonic() > deadline or not hash_one(*each, _SMALL):
            left.append(each)
    with ThreadPoolExecutor(_HASHING_THREADS, "toolkit-inputs") as pool:
        shares = (left[first::_HASHING_THREADS] for first in range(min(_HASHING_THREADS, len(left))))
        list(pool.map(lambda share: list(starmap(hash_one, share)), shares))
    return {name: found[name] for name, _, _ in wanted if name in found}


def _sha256(path: str) -> str:
    """Unlike hashlib.file_digest, which clears a large buffer first, this is quick for a small file."""
    digest, file = hashlib.sha256(), os.open(path, os.O_RDONLY)
    try:
        while block := os.read(file, _SMALL):
            digest.update(block)
    finally:
        os.close(file)
    return digest.hexdigest()


def files_below(root: str) -> Iterator[str]:
    seen = set()
    for parent, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(parent)) in seen or is_run_folder(Path(parent)):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        yield from (f"{parent}/{name}"[len(root) + 1 :] for name in files if not name.startswith("."))
