"""Do some work in two forks of this process, and compare. Unlike a repeat in the process, that uses nothing up."""

import contextlib
import hashlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from toolkit.runtime.checks.read_only import become_read_only, detach

_SECONDS = 10.0
# A fork lacks the threads and workers of its process, and would wait for one of them for ever.
_SECONDS_ASLEEP = 0.3
_SECONDS_BETWEEN_LOOKS = 0.01

Work = Callable[[], object]


class _Fork(NamedTuple):
    process: int
    pipe: int


def twins_differ(first: Work, second: Work, seconds: float = _SECONDS) -> bool:
    """By the `repr` of their results. False if either fails, waits, takes too long, or does more than read files."""
    # Both are forks of one fork, in which no thread runs on between the first and the second.
    compare = partial(_compare, first, second, time.monotonic() + seconds)
    with contextlib.suppress(OSError), _forked(detach, compare) as fork:  # a fork may be refused
        return _has_answered(fork, seconds + 1) and os.read(fork.pipe, 1) == b"1"
    return False


def _compare(first: Work, second: Work, deadline: float) -> bytes:
    with (
        _forked(become_read_only, partial(_digest, first, 0)) as one,
        _forked(become_read_only, partial(_digest, second, 60)) as other,
    ):
        ones = _result(one, deadline)
        others = ones and _result(other, deadline)
    return b"1" if others and ones != others else b"0"


def _digest(work: Work, seconds_ahead: int) -> bytes:
    """One twin's clock is ahead, or both would make the same seed of the time."""
    now = time.time
    time.time = lambda: now() + seconds_ahead
    return hashlib.sha256(repr(work()).encode()).digest()


@contextlib.contextmanager
def _forked(cut_off: Callable[[int], None], answer: Callable[[], bytes]) -> Iterator[_Fork]:
    reading, writing = os.pipe()
    if not (process := os.fork()):
        try:
            cut_off(writing)
            os.write(writing, answer())
        finally:
            os._exit(0)
    os.close(writing)
    try:
        yield _Fork(process, reading)
    finally:
        os.close(reading)
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)


def _result(twin: _Fork, deadline: float) -> bytes:
    asleep = 0.0
    while not _has_answered(twin, _SECONDS_BETWEEN_LOOKS):
        asleep += _SECONDS_BETWEEN_LOOKS * _is_asleep(twin.process)
        if asleep > _SECONDS_ASLEEP or time.monotonic() > deadline:
            return b""
    return os.read(twin.pipe, 64)


def _has_answered(fork: _Fork, seconds: float) -> bool:
    waiting = select.poll()
    waiting.register(fork.pipe, select.POLLIN)
    return bool(waiting.poll(1000 * seconds))


def _is_asleep(process: int) -> bool:
    """A wait for the disk or for a free core is another state."""
    with contextlib.suppress(OSError):  # a thread has just ended
        return all(b"State:\tS" in (each / "status").read_bytes() for each in Path(f"/proc/{process}/task").iterdir())
    return False
