"""The launcher's side of `max_restarts`: keep a process that has imported torch, and have it fork each parent."""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Iterator
from contextvars import ContextVar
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


_kept: ContextVar[list[WarmParent] | None] = ContextVar("kept", default=None)


@contextlib.contextmanager
def keeping_warm() -> Iterator[None]:
    """The attempts that this thread launches in the block share a warm parent."""
    token = _kept.set(kept := list[WarmParent]())
    try:
        yield
    finally:
        _kept.reset(token)
        for each in kept:
            each.close()


def warm_parent_for(job: Job, interpreter: Interpreter, modules: list[str], plan: Plan) -> WarmParent | None:
    """None for a job that will not be restarted."""
    kept = _kept.get()
    if kept is None or job.mode != TRAIN or not job.keys.max_restarts or job.replay or job.keeps_terminal:
        return None
    if kept and (kept[0].made_of != (interpreter, modules) or kept[0].process.poll() is not None):
        kept.pop().close()
    if not kept:
        kept.append(WarmParent(interpreter, modules, plan))
    return kept[0]
