"""One writer for each run folder. The kernel frees the lock when its last holder dies, however it dies."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from toolkit.errors import ToolkitError

# The ranks of a run that was just killed take a moment to go.
_PATIENCE_SECONDS = 5


@contextmanager
def hold(path: Path) -> Iterator[int]:
    """Yields the lock's descriptor. Child processes that inherit it hold the lock too."""
    with path.open("a") as file:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _try_lock(file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise ToolkitError(f"Another process is running {path.parent}. Stop it first, or use another run_dir.")
            time.sleep(0.05)
        yield file.fileno()


def is_held(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open() as file:
        return not _try_lock(file, fcntl.LOCK_SH)


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
