"""A fork shares its position in each open file with its parent, so that one's seek moves the other's read."""

import contextlib
import fcntl
import os
import stat
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

from toolkit.system.cpython import caller

_DESCRIPTORS = Path("/proc/self/fd")
_STANDARD_STREAMS = 3


class _OpenFile(NamedTuple):
    descriptor: int
    status: os.stat_result
    flags: int
    position: int


def give_workers_their_own_positions() -> None:
    """The workers of a run's loaders, and of any other `DataLoader`. Other forks may share a file on purpose."""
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
