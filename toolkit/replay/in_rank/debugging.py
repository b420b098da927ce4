"""What `resume --debug` adds to its one rank: when the debugger opens, and whether the steps are as recorded."""

import os
import signal
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from types import FrameType
from typing import NoReturn

from toolkit.core.breakpoints import OWN_DEBUGGER
from toolkit.core.context import Context
from toolkit.core.loop import Loop
from toolkit.core.own_code import from_the_experiment
from toolkit.core.plugins import Plugin
from toolkit.errors import ToolkitError
from toolkit.protocol.events import EXIT_INTERRUPTED, STOP_SIGNALS
from toolkit.protocol.job import Replay
from toolkit.record.logged import replay_mismatch
from toolkit.record.metrics import Row, rows_from
from toolkit.replay.in_rank.debugger import Debugger
from toolkit.system.cpython import caller

_SECONDS_BETWEEN_LINES = 10


class Debugging(Plugin):
    """It prints by itself, since a line that went through the launcher could come after the prompt."""

    def __init__(self, context: Context, replay: Replay) -> None:
        self._context, self._replay = context, replay
        self._debugger = Debugger(context, self._leave)
        # The step to stop at, until it is reached.
        self._wanted = replay.debug_step
        self._recorded: Iterator[Row] | None = None
        self._equal: list[int] = []
        self._step, self._last_line, self._failure = 0, monotonic(), ""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Around the experiment, from its import on."""
        self._heed_breakpoints()
        for number in STOP_SIGNALS:  # there is nothing to save, and the step may be waiting at the prompt
            signal.signal(number, lambda *_: os._exit(EXIT_INTERRUPTED))
        signal.signal(signal.SIGINT, self._at_ctrl_c)
        try:
            yield
        except BdbQuit:  # from a debugger that the experiment started
            self._leave()
        except (Exception, KeyboardInterrupt) as error:
            self._failure = traceback.format_exception_only(error)[-1].strip()
            traceback.print_exception(type(error), error, from_the_experiment(error.__traceback__))
            _say(f"{f'Step {self._step}' if self._step else 'The set-up'} was the last to begin. {self._agreement()}")
            self._debugger.examine(error)
            self._leave()
        if self._wanted:
            raise ToolkitError(
                f"--step is {self._wanted}, but the run ends at step {self._step}. Choose an earlier one."
            )
        _say(f"The experiment has returned. {self._agreement()}")
        if not self._debugger.has_opened:
            _say("It met no breakpoint() and no exception. To stop at a step, also an earlier one, pass --step N.")

    def loop_began(self, loop: Loop) -> None:
        self._step = loop.step
        self._recorded = self._recorded or rows_from(Path(self._replay.rows), loop.step + 1)

    def step_began(self, step: int) -> None:
        self._step = step
        if step == self._wanted:
            self._wanted = None
            self._heed_breakpoints()
            _say(f"Step {step} begins. {self._agreement()}")
            self._debugger.stop_in_own_code(caller(), or_in=_adapter_above(caller()))
        elif self._wanted and monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = monotonic()
            _say(f"step {step}/{self._wanted}")

    def step_ended(self, row: Row, left_early: bool) -> None:
        if self._recorded is None or row["step"] > (self._replay.until_step or 0):
            return
        if mismatch := replay_mismatch(next(self._recorded, {}), row):
            _say(f"Step {row['step']} differs from the record: {mismatch}. From here on, these are not the run's bits.")
            self._recorded, self._equal = None, []
        else:
            self._equal = [*(self._equal[:1] or [row["step"]]), row["step"]]

    def _agreement(self) -> str:
        if not self._equal:
            return ""
        first, last = self._equal
        return f"Steps {first} to {last} were as recorded." if last > first else f"Step {last} was as recorded."

    def _heed_breakpoints(self) -> None:
        """Only from the wanted step on."""
        hook = sys.__breakpointhook__ if os.environ.get(OWN_DEBUGGER) else self._at_breakpoint
        sys.breakpointhook = (lambda *_, **__: None) if self._wanted else hook

    def _at_breakpoint(self, *_: object, **__: object) -> None:
        self._debugger.is_seeking = False
        self._debugger.set_trace(caller())

    def _at_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        if self._debugger.is_seeking:  # a second one: the experiment is stuck in a library
            raise KeyboardInterrupt
        _say("\nStopping at the next line of your code. Press Ctrl-C again to stop at once.")
        self._debugger.stop_in_own_code(frame)

    def _leave(self) -> NoReturn:
        sys.stdout.flush()
        if self._failure:
            self._context.events.error(self._failure, self._failure)
        os._exit(bool(self._failure))


def _adapter_above(frame: FrameType) -> FrameType | None:
    """The frame that takes the steps from the core, if that is one such as `toolkit.lightning.fit`."""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("toolkit.core."):
        frame = frame.f_back
    return frame if frame.f_globals.get("__name__", "").startswith("toolkit.") else None


def _say(text: str) -> None:
    print(text.rstrip(), flush=True)
