"""A file of frozen weights is one file in many checkpoints. Notice damage to it while the run still has the weights."""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Thread

from toolkit.record.anchor import Anchor
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.files import link_or_copy, sha256_of

# Reading this much takes about as long as the rest of a save.
READ_AT_ONCE = 64 * 2**20
# Larger files are read in the background, for at most this share of the time.
_SHARE_OF_TIME = 0.1


class SharedFiles:
    def __init__(self) -> None:
        self._reader: Thread | None = None
        self._found: set[str] = set()
        self._next_reading = 0.0

    def damaged(self, files: Mapping[Path, str], is_last: bool) -> set[str]:
        """Those of these SHA-256s whose file no longer has it. Of a large file, a later call tells, or the last."""
        if is_last or sum(path.stat().st_size for path in files) <= READ_AT_ONCE:
            return _read(files)
        if self._reader and self._reader.is_alive():
            return set()
        found, self._found = self._found & {*files.values()}, set()
        if not found and time.monotonic() >= self._next_reading:
            # A daemon, so that a run which stops need not wait for it.
            self._reader = Thread(target=self._read_aside, args=(files,), daemon=True)
            self._reader.start()
        return found

    def _read_aside(self, files: Mapping[Path, str]) -> None:
        began = time.monotonic()
        self._found = _read(files)
        self._next_reading = began + (time.monotonic() - began) / _SHARE_OF_TIME


def mend(checkpoints: Iterable[Checkpoint], damaged: Collection[str], written: Mapping[Path, str]) -> None:
    """Put each of the `written` files in the place of a damaged one that should have the same SHA-256."""
    sound = {sha256: path for path, sha256 in written.items() if sha256 in damaged}
    for checkpoint in checkpoints:
        for name, sha256 in checkpoint.index.get("files", {}).items():
            if sha256 in sound:
                (spare := checkpoint.path / f".{name}.partial").unlink(missing_ok=True)
                link_or_copy(sound[sha256], spare)
                spare.replace(checkpoint.path / name)


def _read(files: Mapping[Path, str]) -> set[str]:
    """All are opened first, since their checkpoint may be pruned before the first has been read."""
    held = []
    for path, sha256 in files.items():
        with suppress(FileNotFoundError):
            held.append((Anchor(path), sha256))
    return {sha256 for file, sha256 in held if not _is_intact(file.path, sha256)}


def _is_intact(path: Path, sha256: str) -> bool:
    try:
        return sha256_of(path) == sha256
    except OSError:  # a bad sector
        return False
