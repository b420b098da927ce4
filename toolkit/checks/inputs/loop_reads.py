"""Which inputs the loop opens itself, and not through a loader, a loss or a mapped function."""

import json
import os

from toolkit.checks.inputs.log import EDIT, READ, WRITE


class LoopReads:
    """It follows the log of opens, in which a file appears when it is first read."""

    def __init__(self, log: int) -> None:
        self._log, self._read_up_to = log, 0
        self._paths: list[str] = []
        self._written: set[str] = set()

    def skip(self) -> None:
        """What was opened since the last call does not count."""
        self._read_up_to = os.lseek(self._log, 0, os.SEEK_END)

    def catch_up(self) -> None:
        start = self._read_up_to
        self.skip()
        if self._read_up_to == start:
            return
        # A worker's line may be half written at either end.
        lines = os.pread(self._log, self._read_up_to - start, start).split(b"\n")
        for kind, path, _, thread in (json.loads(each) for each in lines[:-1] if each.startswith(b'["')):
            if kind == WRITE:
                self._written.add(path)
            elif kind in (READ, EDIT) and thread == os.getpid() and not path.endswith(".py"):
                self._paths.append(path)

    def take(self) -> list[str]:
        self.catch_up()
        paths, self._paths = self._paths, []
        return [each for each in paths if each not in self._written]
