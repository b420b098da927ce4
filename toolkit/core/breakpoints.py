"""A rank has no terminal. So a `breakpoint()` there says how to get one, and the run goes on."""

import os
import shlex
import sys

from toolkit.core.context import Context
from toolkit.core.own_code import quote
from toolkit.protocol.events import Breakpoint
from toolkit.system.cpython import caller

# With this variable, the user has chosen another debugger, or none.
OWN_DEBUGGER = "PYTHONBREAKPOINT"


def pass_over_breakpoints(context: Context) -> None:
    rank_process, seen = os.getpid(), set[tuple[str, int]]()

    def mention(*_: object, **__: object) -> None:
        frame = caller()
        if (place := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.add(place)
            step = context.step if os.getpid() == rank_process else None  # a loader's worker knows no step
            context.events.send(Breakpoint(quote(*place), way_to_debug(context.job.run_dir, step)))

    if not os.environ.get(OWN_DEBUGGER):
        sys.breakpointhook = mention


def way_to_debug(run_dir: str, step: int | None = None) -> str:
    return f"toolkit resume {shlex.quote(run_dir)} --debug{f' --step {step}' if step else ''}"
