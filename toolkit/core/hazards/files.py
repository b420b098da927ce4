"""What the file system leaves to chance: the order of a folder's entries, and a position that forks share."""

import contextlib
import fcntl
import os
import posix
import stat
import threading
import traceback
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.system.cpython import caller, replace_scandir

_DESCRIPTORS = Path("/proc/self/fd")
_STANDARD_STREAMS = 3


def sort_listings() -> None:
    """Two copies of a folder differ in order. `os.walk`, `glob`, `shutil` and `pathlib` all use these functions."""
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


class _OpenFile(NamedTuple):
    descriptor: int
    status: os.stat_result
    flags: int
    position: int


def give_workers_their_own_positions() -> None:
    """A fork shares its position in each open file with its parent, so that one's seek moves the other's read.

    This is for the workers of a run's loaders, and of any other `DataLoader`. Other forks may share on purpose.
    """
    forking = threading.local()

    def note() -> None:
        # Before the fork: the parent may have read on by the time that the worker runs.
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(caller(0)))
        forking.files = _readable_files() if "torch.utils.data.dataloader" in callers else []

    def reopen() -> None:
        for file in forking.files:
            # If it cannot be opened again, a loader's own comparisons find any harm.
            with contextlib.suppress(OSError):
                _reopen(file)

    os.register_at_fork(before=note, after_in_child=reopen)


def _readable_files() -> list[_OpenFile]:
    """A file that is only written, such as a log, stays shared, so that no line overwrites another."""
    found = []
    for descriptor in (int(link.name) for link in _DESCRIPTORS.iterdir()):
        with contextlib.suppress(OSError):  # it has been closed since
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor >= _STANDARD_STREAMS and stat.S_ISREG(status.st_mode) and not flags & os.O_WRONLY:
                found.append(_OpenFile(descriptor, status, flags, os.lseek(descriptor, 0, os.SEEK_CUR)))
    return found


def _reopen(file: _OpenFile) -> None:
    if not os.path.samestat(file.status, os.fstat(file.descriptor)):  # another thread has used the number again
        return
    # The link also leads to a file that has been renamed or deleted.
    own = os.open(_DESCRIPTORS / str(file.descriptor), file.flags & (os.O_ACCMODE | os.O_APPEND))
    try:
        os.lseek(own, file.position, os.SEEK_SET)
        os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))
    finally:
        os.close(own)
