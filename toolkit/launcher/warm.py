"""For restarts and sweeps: keep a process that has imported torch, and have it fork each parent."""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from toolkit.launcher.plan import WARM, Interpreter, Plan
from toolkit.protocol.job import TRAIN, Job

_SECONDS_TO_DIE = 10


class WarmParent:
    """The process of `warm_parent.py`."""

    def __init__(self, interpreter: Interpreter, modules: list[str], first: Plan) -> None:
        self.made_of = interpreter, modules
        self.link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        lifeline, self._lifeline = os.pipe()
        with theirs, os.fdopen(lifeline):
            inherited = [theirs.fileno(), lifeline]
            self.process = interpreter.start([WARM, *map(str, inherited), *modules], first, inherited)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.link.close()
        os.close(self._lifeline)


class ForkedParent:
    """One attempt's parent. It is no child of ours, so its signals and its exit code pass through the warm one."""

    def __init__(self, warm: WarmParent, plan: Plan, path: Path, lifeline: int) -> None:
        self._warm, self._lifeline = warm, lifeline
        self._code: int | None = None
        # While this end is open, the lifeline kills the group, whichever of its processes are left.
        self._far_end = os.dup(plan.lifeline)
        with contextlib.suppress(ConnectionError):  # `exit_code` tells how it died
            plan.send(warm.link, path)

    def exit_code(self, patience: float = 0) -> int | None:
        watcher = select.poll()
        watcher.register(self._warm.link, select.POLLIN)
        if self._code is None and watcher.poll(1000 * patience):
            try:
                self._code = int(self._warm.link.recv(32))
            except (ConnectionError, ValueError):  # the link has closed
                self._code = self._warm.process.wait()
        return self._code

    def signal(self, number: int) -> None:
        self._warm.process.send_signal(number)

    def kill(self) -> None:
        os.write(self._lifeline, b"\0")

    def close(self) -> None:
        self.kill()
        if self.exit_code(_SECONDS_TO_DIE) is None:  # its late answer would pass for the next attempt's
            self.signal(signal.SIGKILL)
            self._warm.process.wait()
        os.close(self._far_end)


@dataclass
class _Keeping:
    has_many_runs: bool
    parent: WarmParent | None = None

    def close(self) -> None:
        if self.parent:
            self.parent.close()
        self.parent = None


_keeping: ContextVar[_Keeping | None] = ContextVar("keeping", default=None)


@contextlib.contextmanager
def keeping_warm(has_many_runs: bool = False) -> Iterator[None]:
    """The attempts that this thread launches in the outermost such block share a warm parent."""
    if _keeping.get():
        yield
        return
    token = _keeping.set(keeping := _Keeping(has_many_runs))
    try:
        yield
    finally:
        _keeping.reset(token)
        keeping.close()


def warm_parent_for(job: Job, interpreter: Interpreter, modules: list[str], plan: Plan) -> WarmParent | None:
    """None for a job that no other will follow."""
    keeping = _keeping.get()
    if keeping is None or job.mode != TRAIN or job.replay or job.keeps_terminal:
        return None
    if not (keeping.has_many_runs or job.keys.max_restarts):
        return None
    if (kept := keeping.parent) and (kept.made_of != (interpreter, modules) or kept.process.poll() is not None):
        keeping.close()
    keeping.parent = keeping.parent or WarmParent(interpreter, modules, plan)
    return keeping.parent
