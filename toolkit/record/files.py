"""Write files so that a kill or a power cut leaves the old content or the new, never a mixture."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from toolkit.errors import ToolkitError

_BLOCK = 4 * 2**20


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def sha256_of(path: Path) -> str:
    """In large blocks, since a thread must win the interpreter's lock back from the loop twice for each."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        block = memoryview(bytearray(min(os.fstat(file.fileno()).st_size + 2**12, _BLOCK)))
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    """The file keeps its time. `source` may be an `Anchor`'s path, which still reads once the file is deleted."""
    try:
        os.link(source.resolve(), target)
    except OSError:  # another file system or one without hard links, another user's file, or a deleted one
        shutil.copyfile(source, target)
        with suppress(OSError):  # such a file system may have no modes either
            shutil.copystat(source, target)
    sync(target)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    sync(partial)
    partial.replace(path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ToolkitError(f"{path} is missing or damaged ({error}). Restore it from a copy of the run.") from None
