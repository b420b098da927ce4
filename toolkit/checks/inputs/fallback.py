"""Without seccomp: Python reports its own opens anywhere, and inotify all others in the folders that are likely."""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH109, PTH118, PTH122

import contextlib
import os
import select
import struct
import sys
import threading
from collections import deque
from pathlib import Path
from typing import Any

from toolkit.checks.inputs.log import OpenLog
from toolkit.record.folder import is_run_folder
from toolkit.record.provenance.places import normal
from toolkit.record.provenance.source_files import CODE, CONFIG
from toolkit.system.linux import open_inotify, watch_folder

_ACCESS, _MODIFY, _CLOSE_NOWRITE, _MOVED_TO, _CREATE, _IS_FOLDER = 0x1, 0x2, 0x10, 0x80, 0x100, 0x40000000
_EVENT = struct.Struct("iIII")
# A user has 8,192 watches in all on an older kernel.
_MOST_FOLDERS = 2000
_AUDITED = frozenset(
    ("open", "os.listdir", "os.scandir", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "sqlite3.connect")
)


def audit_opens(log: OpenLog) -> None:
    """Forked workers inherit the hook."""
    state = threading.local()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _AUDITED or getattr(state, "busy", False):
            return
        state.busy = True
        if not threading.current_thread().name.startswith("toolkit-inputs"):
            with contextlib.suppress(OSError, TypeError, ValueError):  # a descriptor, or no valid path
                _note(log, event, arguments)
        state.busy = False

    sys.addaudithook(audit)


def _note(log: OpenLog, event: str, arguments: tuple[Any, ...]) -> None:
    def absolute(path: Any) -> str:
        return normal(os.path.join(os.getcwd(), os.fsdecode(path)))

    path = absolute(arguments[0] or ".")
    if event == "os.rename":
        log.moved(path, absolute(arguments[1]))
    elif event in ("os.remove", "os.rmdir"):
        log.removed(path)
    elif event == "os.mkdir":
        log.made_folder(path)
    elif event == "sqlite3.connect":
        log.opened(path, os.O_RDWR | os.O_CREAT, os.getpid())
    else:
        log.opened(path, arguments[2] if event == "open" else os.O_DIRECTORY, os.getpid())


class InotifyWatch:
    """inotify does not say who it was. So a file that is written before it is read counts as the run's own."""

    def __init__(self, log: OpenLog, roots: list[str], hashed_whole: str | None) -> None:
        self._log, self._hashed_whole = log, hashed_whole
        self._folders: dict[int, str] = {}
        self._modified: set[str] = set()
        self._lock = threading.Lock()
        self._events = -1
        with contextlib.suppress(OSError):
            self._events = open_inotify()
            self._watch(roots)
            threading.Thread(target=self._follow, name="toolkit-inputs-folders", daemon=True).start()

    def catch_up(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # raised when nothing is left to read
            while content := os.read(self._events, 2**16):
                offset = 0
                while offset < len(content):
                    watch, mask, _, length = _EVENT.unpack_from(content, offset)
                    offset += _EVENT.size + length
                    if length and watch in self._folders:
                        name = os.fsdecode(content[offset - length : offset].rstrip(b"\0"))
                        self._note(f"{self._folders[watch]}/{name}", mask)

    def _follow(self) -> None:
        waiting = select.poll()
        waiting.register(self._events, select.POLLIN)
        while waiting.poll():
            self.catch_up()

    def _note(self, path: str, mask: int) -> None:
        if mask & _IS_FOLDER:
            if mask & (_CREATE | _MOVED_TO):
                self._watch([path])
        elif mask & (_ACCESS | _CLOSE_NOWRITE):
            # Editors and other runs' launchers read these all the time, and the run reads them through Python.
            is_source = os.path.splitext(path)[1] in CODE | CONFIG | {".pyc"}
            # An event comes late, so only the order of events tells which version was read.
            if not is_source and (path in self._modified or not self._log.has_read(path)):
                self._log.opened(path, os.O_RDONLY, os.getpid())
        elif self._log.has_read(path):
            self._modified.add(path)
        else:
            self._log.wrote(path)

    def _watch(self, roots: list[str]) -> None:
        waiting, mask = deque(roots), _ACCESS | _MODIFY | _CLOSE_NOWRITE | _MOVED_TO | _CREATE
        while waiting and len(self._folders) < _MOST_FOLDERS:
            folder = waiting.popleft()
            if folder == self._hashed_whole or not self._log.places.is_watched(f"{folder}/file"):
                continue
            with contextlib.suppress(OSError):
                if (watch := watch_folder(self._events, folder, mask)) not in self._folders:
                    self._folders[watch] = folder
                    with os.scandir(folder) as entries:
                        waiting += (each.path for each in entries if each.is_dir() and not is_run_folder(Path(each)))
