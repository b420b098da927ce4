"""Do some work in two forks of this process, and compare. Unlike a repeat in the process, that uses nothing up."""

import contextlib
import hashlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterator

from toolkit.runtime.checks.read_only import become_read_only

# A fork lacks the other threads of its process, and may wait for one of them for ever.
_SECONDS = 10.0


def twins_differ(first: Callable[[], object], second: Callable[[], object], seconds: float = _SECONDS) -> bool:
    """By the `repr` of their results. False if either fails, takes too long, or does more than read files."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError), _twin(first, 0) as one, _twin(second, 60) as other:  # a fork may be refused
        results = [_result(pipe, deadline) for pipe in (one, other)]
        return all(results) and results[0] != results[1]
    return False


@contextlib.contextmanager
def _twin(work: Callable[[], object], seconds_ahead: int) -> Iterator[int]:
    """Yields the pipe for its result. One twin's clock is ahead, or both would make the same seed of the time."""
    reading, writing = os.pipe()
    if not (process := os.fork()):
        try:
            become_read_only(but_for=writing)
            now = time.time
            time.time = lambda: now() + seconds_ahead
            os.write(writing, hashlib.sha256(repr(work()).encode()).digest())
        finally:
            os._exit(0)
    os.close(writing)
    try:
        yield reading
    finally:
        os.close(reading)
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)


def _result(pipe: int, deadline: float) -> bytes:
    waiting = select.poll()
    waiting.register(pipe, select.POLLIN)
    return os.read(pipe, 64) if waiting.poll(1000 * max(0, deadline - time.monotonic())) else b""
