"""How the watch on inputs plugs into a run."""

import json
import os
from pathlib import Path
from typing import Any

from toolkit.checks.inputs.log import EDIT, READ, WRITE
from toolkit.checks.inputs.watch import DataWatch
from toolkit.core.checkpoint.state import RunState
from toolkit.core.context import Context
from toolkit.core.data.loader import Loader
from toolkit.core.loop import Loop
from toolkit.core.plugins import Hook, Plugin
from toolkit.core.work import Work
from toolkit.record.metrics import Row


class InputCheck(Plugin):
    """It also tells the loop's variables which files the loop read itself, and not through a loader or a function."""

    def __init__(self, context: Context, state: RunState) -> None:
        self._context, self._state, self._watch = context, state, DataWatch(context)
        self._reads = _LoopReads(self._watch.lines)

    def named_data(self, path: Path) -> None:
        self._watch.declare(path)

    def set_up_ended(self) -> None:
        self._record()

    def loop_began(self, loop: Loop) -> None:
        self._reads.take()

    def next_loop_began(self, loop: Loop) -> None:
        self._record()
        self._reads.take()

    def loading(self, loader: Loader, loaded: list[Any]) -> Hook:
        self._reads.catch_up()
        yield None
        self._reads.skip()

    def working(self, work: Work) -> Hook:
        self._reads.catch_up()
        yield None
        yield None
        yield None
        self._reads.skip()

    def step_ended(self, row: Row, left_early: bool) -> None:
        if (paths := self._reads.take()) and self._context.world.rank == 0:
            self._state.variables.note_first_use(paths)

    def saving(self) -> None:
        self._record()

    def finished(self, result: object) -> None:
        self._record(is_last=True)

    def _record(self, is_last: bool = False) -> None:
        with self._context.events.patient():
            self._watch.record(is_last)
        self._reads.skip()


class _LoopReads:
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
