"""What ranks tell their launcher: one JSON object a line, on a pipe apart from their output."""

import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Each of these asks a run to save and stop.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
# Makes a rank print the stacks of its threads.
STACK_SIGNAL = signal.SIGRTMIN + 3
# A rank's exit code once it has saved and stopped, and the command's: EX_TEMPFAIL, "try again later".
EXIT_INTERRUPTED = 75
# Set in the environment of each rank of an experiment.
IN_RANK = "TOOLKIT_IN_RANK"


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[list[signal.Signals]]:
    # nohup ignores SIGHUP, and that must hold.
    handled = [each for each in STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in handled}
    try:
        yield handled
    finally:
        for number, usual in previous.items():
            signal.signal(number, usual)


class Events:
    def __init__(self, descriptor: int) -> None:
        self._pipe = os.fdopen(descriptor, "w")
        self._last_sent = 0.0

    def send(self, kind: str, **fields: Any) -> None:
        self._last_sent = time.monotonic()
        self._pipe.write(json.dumps({"kind": kind, "time": time.time(), **fields}) + "\n")
        self._pipe.flush()

    def is_due(self) -> bool:
        """Whether enough time has passed that another routine event is worth its cost."""
        return time.monotonic() - self._last_sent > 0.1

    def alive(self) -> None:
        """Tell the launcher that this rank is not hung."""
        if self.is_due():
            self.send("alive")

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Work that may rightly take any time, such as preparing data."""
        self.send("patience", change=1)
        try:
            yield
        finally:
            self.send("patience", change=-1)
