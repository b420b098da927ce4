"""In each Python process of a script: note the files that it uses, and copy an input just before it is overwritten.

It imports only the standard library, since the script's interpreter need not have toolkit installed.
"""

# Paths are plain text here, since every open passes.
# ruff: noqa: PTH100, PTH104, PTH110, PTH112, PTH113, PTH114, PTH118, PTH119, PTH120, PTH123, PTH202

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import shutil
import threading

_LARGEST_EDITED = 2**30


class FileNotes:
    """The `FileLog` of a script. The launcher finds most writes by the files' times, and these add those elsewhere.

    All processes append to the file `notes`. Files that are older than `began` are copied to `copies`, if it is given.
    """

    def __init__(self, notes: str, copies: str | None = None, began: int = 0) -> None:
        self._path, self._copies, self._began = notes, copies, began
        self._file = os.open(notes, os.O_WRONLY | os.O_APPEND)
        self._noted: set[tuple[str, str]] = set()
        self._read: set[str] = set()
        self._position = 0

    def note(self, kind: str, text: str) -> None:
        if (kind, text) not in self._noted:
            self._noted.add((kind, text))
            os.write(self._file, json.dumps([kind, text]).encode() + b"\n")

    def opened(self, path: str, flags: int, process: int) -> None:
        if flags & os.O_DIRECTORY:  # as a temporary file without a name is opened
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            # numpy maps a data set for editing unless it is told otherwise, and that may be far too large to copy.
            most = math.inf if flags & (os.O_TRUNC | os.O_APPEND) else _LARGEST_EDITED
            self._before_change(os.path.realpath(path), is_input=not flags & os.O_TRUNC, most=most)
            self.note("write", os.path.abspath(path))
        elif not path.endswith((".py", ".pyc")):
            self.note("read", os.path.abspath(path))

    def moved(self, old: str, new: str) -> None:
        self._before_change(_physical(old), is_input=True)
        self._before_change(_physical(new))
        if not os.path.isdir(old):
            self.note("write", os.path.abspath(new))

    def removed(self, path: str) -> None:
        self._before_change(_physical(path))

    def made_folder(self, path: str) -> None:
        if not os.path.exists(path):
            self.note("write", os.path.abspath(path))

    def _before_change(self, path: str, is_input: bool = False, most: float = math.inf) -> None:
        """If an older file is about to be lost and the run has read it, copy it into the record for a replay."""
        if not self._copies:
            return
        with contextlib.suppress(OSError, ValueError):  # a replay then says that the input is gone
            if os.path.isdir(path) and not os.path.islink(path):
                inputs = [each for each in self._read_so_far() if each.startswith(path + "/")]
            elif self._is_older(path) and not path.endswith((".log", ".lock", ".pyc")):
                inputs = [path] if is_input or path in self._read_so_far() else []
            else:
                inputs = []
            for each in filter(self._is_older, inputs):
                self.note("overwrite", each)
                if os.path.getsize(each) <= most:
                    self._keep_copy(each, self._copies)

    def _is_older(self, path: str) -> bool:
        return os.path.isfile(path) and os.lstat(path).st_ctime_ns < self._began

    def _read_so_far(self) -> set[str]:
        """By any process of the run, since one rank may load what another saves."""
        with open(self._path, "rb") as file:
            file.seek(self._position)
            lines = [line for line in file if line.endswith(b"\n")]
            end = self._position + sum(map(len, lines))
        read = [text for kind, text in map(json.loads, lines) if kind == "read"]
        self._read.update([*map(_physical, read), *map(os.path.realpath, filter(os.path.islink, read))])
        self._position = end
        return self._read

    def _keep_copy(self, path: str, copies: str) -> None:
        copy = os.path.join(copies, hashlib.sha256(os.fsencode(path)).hexdigest())
        # The script's own save needs room too.
        if not os.path.exists(copy) and 4 * os.path.getsize(path) < shutil.disk_usage(copies).free:
            partial = shutil.copy2(path, f"{copy}.{os.getpid()}.{threading.get_ident()}")
            if self._is_older(path):  # another rank may have begun to write it meanwhile
                os.rename(partial, copy)


def _physical(path: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
