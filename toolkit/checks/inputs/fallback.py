"""Without seccomp: inotify reports the opens that Python's audit hook cannot see, in the folders that are likely."""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH122

import contextlib
import os
import select
import struct
import threading
from collections import deque
from pathlib import Path

from toolkit.checks.inputs.log import OpenLog
from toolkit.record.folder import is_run_folder
from toolkit.record.provenance.source_files import CODE, CONFIG
from toolkit.system.linux import open_inotify, watch_folder

_ACCESS, _MODIFY, _CLOSE_NOWRITE, _MOVED_TO, _CREATE, _IS_FOLDER = 0x1, 0x2, 0x10, 0x80, 0x100, 0x40000000
_EVENT = struct.Struct("iIII")
# A user has 8,192 watches in all on an older kernel.
_MOST_FOLDERS = 2000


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
