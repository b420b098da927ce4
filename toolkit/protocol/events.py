"""What ranks tell their launcher: one event a line, as JSON, on a pipe apart from their output."""

import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, get_args

from toolkit.record.performance import Performance

# Each of these asks a run to save and stop.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
# Makes a rank print the stacks of its threads.
STACK_SIGNAL = signal.SIGRTMIN + 3
# A rank's exit code once it has saved and stopped, and the command's: EX_TEMPFAIL, "try again later".
EXIT_INTERRUPTED = 75
# Set in the environment of each rank of an experiment.
IN_RANK = "TOOLKIT_IN_RANK"


@dataclass(frozen=True)
class Alive:
    """The rank is not hung. Every other event shows that too."""


@dataclass(frozen=True)
class Patience:
    """Work that may rightly take any time begins or ends."""

    begins: bool


@dataclass(frozen=True)
class Progress:
    row: dict[str, Any]
    total: int
    # The row has more than the one before it, such as an evaluation.
    notable: bool
    # The fields of a `Performance`, for the steps of this attempt.
    so_far: dict[str, Any]


@dataclass(frozen=True)
class Notice:
    """A line for the launcher's log and, if `shown`, for the user."""

    text: str
    shown: bool


@dataclass(frozen=True)
class Breakpoint:
    """The rank has passed over the one in this quoted line. The command would stop there."""

    line: str
    command: str


@dataclass(frozen=True)
class Versions:
    """Of the libraries that only a rank can ask."""

    versions: dict[str, Any]


@dataclass(frozen=True)
class Change:
    """Something that can alter the bits differs from what the run began with."""

    text: str


@dataclass(frozen=True)
class Doubt:
    """The result may depend on the number of ranks, and the run cannot tell. The text quotes the line."""

    text: str


@dataclass(frozen=True)
class NeedsOneRank:
    """The experiment does something that is right on one rank, and that would stop it on several."""

    text: str


@dataclass(frozen=True)
class FollowsTheClock:
    """The experiment has read a clock, and hands a value of rank 0 to all ranks on the quoted line."""

    line: str


@dataclass(frozen=True)
class Failure:
    message: str
    # Empty where the experiment was refused its input.
    traceback: str
    # By the wall clock, so that the first of several ranks' failures can be told.
    time: float


@dataclass(frozen=True)
class Exit:
    """Sent by the ranks' parent. A negative code is a signal's number."""

    rank: int
    code: int


Event = (
    Alive
    | Patience
    | Progress
    | Notice
    | Breakpoint
    | Versions
    | Change
    | Doubt
    | NeedsOneRank
    | FollowsTheClock
    | Failure
    | Exit
)
Listener = Callable[[Event], None]
_TYPES: dict[str, type[Event]] = {kind.__name__: kind for kind in get_args(Event)}


def decode(line: bytes) -> Event:
    name, fields = json.loads(line)
    return _TYPES[name](**fields)


class Events:
    """The sender's end of the pipe."""

    def __init__(self, descriptor: int) -> None:
        self._pipe = os.fdopen(descriptor, "w")
        self._last_sent = 0.0

    def send(self, event: Event) -> None:
        self._last_sent = monotonic()
        self._pipe.write(json.dumps([type(event).__name__, vars(event)]) + "\n")
        self._pipe.flush()

    def is_due(self) -> bool:
        """Whether enough time has passed that another routine event is worth its cost."""
        return monotonic() - self._last_sent > 0.1

    def alive(self) -> None:
        if self.is_due():
            self.send(Alive())

    def progress(self, row: dict[str, Any], total: int, notable: bool, so_far: Performance) -> None:
        self.send(Progress(row, total, notable, vars(so_far)))

    def notice(self, text: str) -> None:
        self.send(Notice(text, shown=True))

    def log(self, text: str) -> None:
        self.send(Notice(text, shown=False))

    def versions(self, versions: dict[str, Any]) -> None:
        self.send(Versions(versions))

    def change(self, text: str) -> None:
        self.send(Change(text))

    def error(self, message: str, traceback: str = "") -> None:
        self.send(Failure(message, traceback, time.time()))

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Work that may rightly take any time, such as preparing data."""
        self.send(Patience(begins=True))
        try:
            yield
        finally:
            self.send(Patience(begins=False))
