"""Keep hold of a file or folder itself, since its path may come to name another."""

import contextlib
import os
import weakref
from pathlib import Path


class Anchor:
    """While it is held, the kernel gives its inode to nothing else, even if it is deleted."""

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        """`descriptor` is one that was opened on `path` earlier, and that the caller keeps open."""
        self.origin = path.absolute()
        held = os.open(path, os.O_PATH) if descriptor is None else descriptor
        if descriptor is None:
            weakref.finalize(self, os.close, held)
        self.identity = _identity(os.fstat(held))
        # Leads to it wherever it is moved, but only in this process and while this object lives.
        self.path = Path(f"/proc/self/fd/{held}")

    def is_at(self, path: Path) -> bool:
        try:
            return _identity(path.stat()) == self.identity
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # a network file system's passing trouble is no proof of a move
            return True

    def has_left(self) -> bool:
        return not self.is_at(self.origin)

    def find(self) -> Path | None:
        """Where it is now. None if it was deleted, or moved by another machine or to another disk."""
        with contextlib.suppress(OSError):
            place = self.path.readlink()
            if _identity(place.stat()) == self.identity:
                return place
        return None


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}"
