"""Hash many files quickly, and none again that has not changed."""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH116, PTH123

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from toolkit.record.folder import is_run_folder

_HASHING_THREADS = 8


class FileHash(TypedDict):
    # Empty if the content that the run read was gone before it could be hashed.
    sha256: str
    # Size, inode and the times of the last write and change. While they stand, the file is not read again.
    stamp: list[int]


def hash_all(wanted: list[tuple[str, str, FileHash | None]]) -> dict[str, FileHash]:
    """For each name, path and earlier hash, the present hash. Leaves out what is no readable file."""

    def hash_share(first: int) -> dict[str, FileHash]:
        found = {}
        for name, path, known in wanted[first::_HASHING_THREADS]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                status = os.stat(path)
                stamp = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
                if known and known["stamp"] == stamp:
                    found[name] = known
                elif stat.S_ISREG(status.st_mode):
                    found[name] = {"sha256": _sha256(path), "stamp": stamp}
        return found

    with ThreadPoolExecutor(_HASHING_THREADS, "toolkit-inputs") as pool:
        shares = pool.map(hash_share, range(min(_HASHING_THREADS, len(wanted))))
    found = {name: entry for share in shares for name, entry in share.items()}
    return {name: found[name] for name, _, _ in wanted if name in found}


def _sha256(path: str) -> str:
    """Unlike hashlib.file_digest, which clears a large buffer first, this is quick for a small file."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(2**18):
            digest.update(block)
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
