"""Turn what a rank's processes do to files into a short log: a line for each file, and another if it has changed."""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH110, PTH112, PTH116

import contextlib
import json
import os
import stat
from importlib.util import source_from_cache
from typing import Any

from toolkit.record.provenance.places import Places, stamp_of

# EDIT is an open for both reading and writing, which is how sqlite3 and np.memmap open a file that they only read.
READ, EDIT, IMPORT, WRITE, LIST, PROCESS = "read", "edit", "import", "write", "list", "process"
APPEND = "append"


class OpenLog:
    """Each call comes before the operation itself. Paths are absolute, and all three files are descriptors.

    `lines` gets the log. `journal` gets the run's own files. `loop_began` is empty during the set-up, and
    then grows by a byte whenever the log is collected.
    """

    def __init__(self, places: Places, project: str, lines: int, journal: int, loop_began: int) -> None:
        self.places, self.project = places, project
        self.descriptors = self._lines, self._journal, self._loop_began = lines, journal, loop_began
        self._seen: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._written: dict[str, int] = {}
        self._appended: set[str] = set()
        self._processes: set[int] = set()

    def opened(self, path: str, flags: int, process: int) -> None:
        reading = READ
        if path.endswith(".pyc"):  # Python looks for it first, and opens the source only if need be
            if flags & os.O_ACCMODE:
                return
            with contextlib.suppress(ValueError):
                path, reading = source_from_cache(path), IMPORT
        if flags & os.O_PATH or not self.places.is_watched(path):
            return
        if process not in self._processes:
            self._processes.add(process)
            self._add(PROCESS, "", process)
        if flags & os.O_APPEND and path not in self._appended:
            self._appended.add(path)
            self._add(APPEND, path, None)
        try:
            status = os.stat(path)
        except OSError:
            if flags & os.O_CREAT:
                self.wrote(path)
            return
        access, is_file = flags & os.O_ACCMODE, stat.S_ISREG(status.st_mode)
        if is_file and (access == os.O_WRONLY or flags & os.O_TRUNC):
            self.wrote(path)
        elif is_file or (flags & os.O_DIRECTORY and not access):
            kind, stamp = (EDIT if access else reading) if is_file else LIST, stamp_of(status)
            if self._seen.get(path) != (kind, stamp):
                with contextlib.suppress(OSError):
                    self._add(kind, path, stamp if is_file else _names_in(path), process)
                self._seen[path] = (kind, stamp)

    def wrote(self, path: str) -> None:
        if not self.places.is_watched(path) or "/__pycache__/" in path:
            return
        period = os.fstat(self._loop_began).st_size
        if self._written.get(path) != period:
            self._written[path], late = period, period > 0
            for alias in {path, os.path.realpath(path)}:
                self._add(WRITE, alias, late)
                with contextlib.suppress(OSError):  # a full disk is for the run itself to report
                    os.write(self._journal, _line(alias.removeprefix(self.project + "/"), late))

    def moved(self, old: str, new: str) -> None:
        """A file that gets another name is the run's own, unless it was there before the run and nobody wrote it."""
        if os.path.isdir(old):
            for path in [each for each in list(self._written) if each.startswith(old + "/")]:
                self.wrote(new + path[len(old) :])
        elif old in self._written or not self.places.is_watched(old):
            self.wrote(new)

    def removed(self, path: str) -> None:
        if path in self._seen or path.rpartition("/")[0] in self._seen:
            self.wrote(path)

    def made_folder(self, path: str) -> None:
        if path.rpartition("/")[0] in self._seen and not os.path.exists(path):
            self.wrote(path)

    def has_read(self, path: str) -> bool:
        return path in self._seen and path not in self._written

    def _add(self, kind: str, path: str, detail: Any, thread: int = 0) -> None:
        os.write(self._lines, _line(kind, path, detail, thread))


def _names_in(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        return [entry.name + "/" * entry.is_dir() for entry in entries]


def _line(*fields: Any) -> bytes:
    return json.dumps(fields).encode() + b"\n"
