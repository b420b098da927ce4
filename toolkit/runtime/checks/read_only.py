"""Cut a fork off from all that it shares with its parent. It may read files, and ends as soon as it tries more."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from toolkit.runtime.inputs.listener import SYSCALLS
from toolkit.runtime.inputs.seccomp import ALLOW, JUMP_IF_EQUAL, LOAD, NO_NEW_PRIVILEGES, RETURN, Filter

_SET_DEATH_SIGNAL, _SET_SECCOMP, _FILTER = 1, 22, 2
_JUMP_IF_ANY_BIT, _TRAP = 0x45, 0x30000
# socket, execve and truncate.
_FURTHER_CALLS = {"x86_64": (41, 59, 76), "aarch64": (198, 221, 45)}
# Where a filter finds a call's flags.
_FLAGS_AT = {"open": 24, "openat": 32}
_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def become_read_only(but_for: int) -> None:
    """`but_for` is a descriptor that stays as it is. Raises where the kernel cannot do this."""
    detach(but_for)
    libc = ctypes.CDLL(None)
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs short, the parent must not be the one to go
    for number in (signal.SIGSYS, signal.SIGSEGV):  # without a core dump
        libc.signal(number, libc._exit)
    for start, end in re.findall(rb"(?m)^(\w+)-(\w+) rw.s ", Path("/proc/self/maps").read_bytes()):
        libc.mprotect(*map(ctypes.c_ulong, (int(start, 16), int(end, 16) - int(start, 16), mmap.PROT_READ)))
    sys.dont_write_bytecode = True
    sys.addaudithook(_end_before_a_pipe)
    libc.prctl(NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if libc.prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER), ctypes.byref(Filter.of(_trap_all_but_reading()))):
        raise OSError("seccomp is not available")


def detach(but_for: int) -> None:
    """A file that is being read gets a position of its own. All else can no longer be read, and is written in vain.

    The fork also ends with its parent.
    """
    ctypes.CDLL(None).prctl(_SET_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for link in list(Path("/proc/self/fd").iterdir()):
        if (number := int(link.name)) == but_for or not os.path.lexists(link):
            continue
        own = os.dup(nowhere)
        with contextlib.suppress(OSError):
            if _is_stored(link) and not fcntl.fcntl(number, fcntl.F_GETFL) & os.O_WRONLY:
                os.dup2(reopened := os.open(link, os.O_RDONLY), own)
                os.close(reopened)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, number)
        os.close(own)


def _end_before_a_pipe(event: str, arguments: tuple[Any, ...]) -> None:
    """What is read from a named pipe or a device is gone."""
    if event == "open" and not isinstance(arguments[0], int):
        path = Path(os.fsdecode(arguments[0]))
        if path.exists() and not _is_stored(path):
            os._exit(0)


def _is_stored(path: Path) -> bool:
    return path.is_file() or path.is_dir()


def _trap_all_but_reading() -> list[tuple[int, int, int, int]]:
    machine, trap, allow = os.uname().machine, (RETURN, 0, 0, _TRAP), (RETURN, 0, 0, ALLOW)
    program = [(LOAD, 0, 0, 0)]
    for number, name in (SYSCALLS[machine][2] | dict.fromkeys(_FURTHER_CALLS[machine], "")).items():
        by_flags = [(LOAD, 0, 0, _FLAGS_AT.get(name, 0)), (_JUMP_IF_ANY_BIT, 0, 1, _CHANGING), trap, allow]
        answer = by_flags if name in _FLAGS_AT else [trap]
        program += [(JUMP_IF_EQUAL, 0, len(answer), number), *answer]
    return [*program, allow]
