"""Have Python report what it does to files, before it does it. An experiment without seccomp and a script use this.

`toolkit run` loads this file into interpreters that may lack toolkit, so it imports only the standard library.
"""

# Paths are plain text here, since every open passes.
# ruff: noqa: PTH109, PTH115, PTH118

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

FILE_EVENTS = frozenset(("open", "os.rename", "os.remove", "os.mkdir"))
ALL_EVENTS = FILE_EVENTS | {"os.listdir", "os.scandir", "os.rmdir", "sqlite3.connect"}
# How the names of the threads begin that do the record's own reading.
UNWATCHED = "toolkit-inputs"

_this_thread = threading.local()


class FileLog(Protocol):
    """Whoever is told. Paths are absolute."""

    def opened(self, path: str, flags: int, process: int) -> None: ...

    def moved(self, old: str, new: str) -> None: ...

    def removed(self, path: str) -> None: ...

    def made_folder(self, path: str) -> None: ...


def audit_opens(log: FileLog, events: frozenset[str], spell: Callable[[str], str] = str) -> None:
    """`spell` gives the name under which the log wants a path. Forked workers inherit the hook."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and not getattr(_this_thread, "is_paused", False):
            with own_work():
                if not threading.current_thread().name.startswith(UNWATCHED):
                    _tell(log, event, arguments, spell)

    sys.addaudithook(audit)


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """What the log opens is not reported, and a bad path is left for the program's own call to refuse."""
    _this_thread.is_paused = True
    try:
        with contextlib.suppress(OSError, TypeError, ValueError):  # a descriptor, or no valid path
            yield
    finally:
        _this_thread.is_paused = False


def absolute(path: Any, folder: int = -1) -> str:
    """A relative path counts from the descriptor `folder`, if there is one."""
    name = os.fsdecode("." if path is None else path)
    if name.startswith("/"):
        return name
    return os.path.join(os.readlink(f"/proc/self/fd/{folder}") if folder >= 0 else os.getcwd(), name)


def _tell(log: FileLog, event: str, arguments: tuple[Any, ...], spell: Callable[[str], str]) -> None:
    if event == "os.rename":
        old, new, old_folder, new_folder = arguments
        log.moved(spell(absolute(old, old_folder)), spell(absolute(new, new_folder)))
    elif event in ("os.remove", "os.rmdir"):
        log.removed(spell(absolute(*arguments)))
    elif event == "os.mkdir":
        log.made_folder(spell(absolute(arguments[0], arguments[2])))
    elif event == "sqlite3.connect":
        log.opened(spell(absolute(arguments[0])), os.O_RDWR | os.O_CREAT, os.getpid())
    else:
        log.opened(spell(absolute(arguments[0])), arguments[2] if event == "open" else os.O_DIRECTORY, os.getpid())
