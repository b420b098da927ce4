"""Tell each launch of this process about the stop signals that it gets, whichever thread the launch runs in.

Only the main thread may call `signal.signal`. While no launch runs there, `faulthandler.register` stands in: any
thread may call it, and it writes a stack to a pipe of ours for each signal.
"""

import atexit
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from toolkit.protocol.events import EXIT_INTERRUPTED, STOP_SIGNALS

# Gives the signals that have come since the launch began to listen.
Requests = Callable[[], list[int]]
_STACK_HEADING = b"(most recent call first)"


def _heeded() -> list[signal.Signals]:
    # nohup ignores SIGHUP, and that must hold.
    return [each for each in STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[list[signal.Signals]]:
    """For the main thread."""
    previous = {number: signal.signal(number, handler) for number in _heeded()}
    try:
        yield list(previous)
    finally:
        for number, usual in previous.items():
            signal.signal(number, usual)


class _Signals:
    """A process has one handler for each signal, so its launches share this. They only read from it."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._received: list[int] = []
        self._threads: list[threading.Thread] = []
        self._pipes: dict[int, tuple[int, int]] = {}

    @contextmanager
    def listening(self) -> Iterator[Requests]:
        handlers = ExitStack()
        with self._guard:
            self._read_pipes()
            first = len(self._received)
            self._threads.append(threading.current_thread())
            if in_main_thread():
                self._close_pipes()
                handlers.enter_context(handling_stop_signals(lambda number, frame: self._received.append(number)))
            self._open_pipes()
        try:
            yield lambda: self._since(first)
        finally:
            with self._guard:
                self._threads.remove(threading.current_thread())
                handlers.close()
                if self._threads:
                    self._open_pipes()
                else:
                    self._close_pipes()

    def stop_all_and_wait(self) -> None:
        """Python does not wait for a daemon thread, nor for one whose `join` was interrupted."""
        self._received.append(signal.SIGTERM)
        while self._threads:
            with suppress(KeyboardInterrupt):  # the launches have heard it too
                time.sleep(0.05)

    def forget(self) -> None:
        """A forked child has none of the launches, and its signals are not meant for them."""
        for number in self._pipes:
            faulthandler.unregister(number)
        self._guard, self._threads, self._pipes = threading.Lock(), [], {}

    def _since(self, first: int) -> list[int]:
        with self._guard:
            self._read_pipes()
            return self._received[first:]

    def _open_pipes(self) -> None:
        if self._pipes or threading.main_thread() in self._threads:
            return
        for number in _heeded():
            self._pipes[number] = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            # Ctrl-C reaches the main thread too, which must stop handing out work.
            goes_on = number == signal.SIGINT and callable(signal.getsignal(number))
            faulthandler.register(number, self._pipes[number][1], all_threads=False, chain=goes_on)

    def _read_pipes(self) -> None:
        for number, (reader, _) in self._pipes.items():
            with suppress(BlockingIOError):
                self._received += [number] * os.read(reader, 2**16).count(_STACK_HEADING)

    def _close_pipes(self) -> None:
        for number in self._pipes:
            faulthandler.unregister(number)
        self._read_pipes()
        while self._pipes:
            for end in self._pipes.popitem()[1]:
                os.close(end)


class _ThisThread(threading.local):
    requests: Requests | None = None
    was_stopped = False


_signals, _thread = _Signals(), _ThisThread()
atexit.register(_signals.stop_all_and_wait)
os.register_at_fork(after_in_child=_signals.forget)


@contextmanager
def stop_requests() -> Iterator[Requests]:
    """Within the block, a stop signal is noted and does not end the process."""
    if _thread.requests:
        yield _thread.requests
    else:
        with _signals.listening() as requests:
            yield requests


@contextmanager
def stoppable() -> Iterator[None]:
    """Around a whole launch. A signal interrupts the main thread's set-up by itself, but another thread must listen."""
    if in_main_thread() or _thread.requests:
        yield
        return
    if _thread.was_stopped:  # a pool would go on with the rest of its queue
        print("This thread's last run was told to stop, so it starts no other.", file=sys.stderr)
        raise SystemExit(EXIT_INTERRUPTED)
    with _signals.listening() as requests:
        _thread.requests = requests
        try:
            yield
        finally:
            _thread.requests, _thread.was_stopped = None, bool(requests())
