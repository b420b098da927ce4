"""pdb, as a debugging session needs it: it can wait for the user's own code, and leaves the generators as they were."""

import pdb
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType
from typing import Any, NoReturn

from toolkit.core.context import Context
from toolkit.core.own_code import is_toolkits
from toolkit.launcher.stopping import in_main_thread


class Debugger(pdb.Pdb):
    def __init__(self, context: Context, leave: Callable[[], NoReturn]) -> None:
        super().__init__(nosigint=True)
        self._streams, self._own_code, self._leave = context.streams, context.own_code, leave
        # It stops at the next line of the user's own code, and nowhere before.
        self.is_seeking = False
        self.has_opened = False
        # A frame of toolkit's that runs the loop for the user, who may have no code in a step.
        self._stand_in: FrameType | None = None

    def stop_in_own_code(self, frame: FrameType | None, or_in: FrameType | None = None) -> None:
        """`frame` is running now, or has called what is."""
        self.is_seeking, self._stand_in = True, or_in
        self.set_trace(frame)
        self.set_step()
        while frame:  # since Python 3.13, set_trace also stops within a line
            frame.f_trace_opcodes, frame = False, frame.f_back

    def examine(self, error: BaseException) -> None:
        self.is_seeking = False
        self.reset()
        self.interaction(None, error.__traceback__)

    def stop_here(self, frame: FrameType) -> bool:
        return frame is self._stand_in or self._is_own(frame) if self.is_seeking else super().stop_here(frame)

    def user_call(self, frame: FrameType, argument_list: None) -> None:
        if not self.is_seeking:
            super().user_call(frame, argument_list)

    def user_line(self, frame: FrameType) -> None:
        self.is_seeking = False
        super().user_line(frame)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        """Without toolkit's frames and those that led to it. After an exception, the user's innermost is selected."""
        stack, index = super().get_stack(f, t)
        frames = [frame for frame, _ in stack]
        running = self._own_code.frames() if f else list(filter(self._is_own, frames))
        own = [place for place, frame in enumerate(frames) if frame in running]
        index = own[-1] if own and f in (None, self._stand_in) else index
        first = min(own[0], index) if own else 0
        shown = [
            place
            for place in range(first, len(stack))
            if place == index or not is_toolkits(frames[place].f_globals.get("__name__"))
        ]
        return [stack[place] for place in shown], shown.index(index)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if self.is_seeking:
            return
        self.has_opened = True
        with self._streams.aside(), _ctrl_c_clears_the_line():
            super().interaction(frame, traceback)

    def do_quit(self, arg: str) -> NoReturn:
        """q(uit)
        End the session."""
        self._leave()  # pdb would raise an exception, which the experiment may catch

    def do_EOF(self, arg: str) -> NoReturn:
        self.message("")
        self._leave()

    def do_run(self, arg: str) -> None:
        self.error("To start again, quit and give the command anew.")

    do_q = do_exit = do_quit
    do_restart = do_run

    def _is_own(self, frame: FrameType) -> bool:
        return self._own_code.has_namespace(frame.f_globals)


@contextmanager
def _ctrl_c_clears_the_line() -> Iterator[None]:
    """Only the main thread can change a handler. A hook of the backward pass may run in another."""
    if not in_main_thread():
        yield
        return
    outside = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, outside)
