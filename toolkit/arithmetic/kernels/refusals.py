"""Recognise torch's refusal of an operation that does not repeat, and put it in the user's terms."""

import linecache
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType, TracebackType

# The test of that name in record/provenance/libraries.py, which this folder may not import.
IsUsers = Callable[[str, str], bool]

_REFUSAL = re.compile(r"([^:\n]+?) does not have a deterministic implementation, but you set")
_IN_OWN_LOOP = "call torch.use_deterministic_algorithms(True, warn_only=True), after which results may differ"


def refused_operation(error: BaseException) -> str | None:
    found = _REFUSAL.search(str(error)) if isinstance(error, RuntimeError) else None
    return found[1].strip() if found else None


def explain_refusal(error: BaseException, way_out: str, is_users: IsUsers) -> str | None:
    """None for any other error. `way_out` says how to run the operation all the same."""
    if not (refused := refused_operation(error)):
        return None
    place = users_line(list(traceback.walk_tb(error.__traceback__)), is_users)
    return (
        f"The operation {refused} can give other bits on each run, and toolkit has no stand-in for it. Use another "
        f"operation, move this one to the CPU if it repeats there, or {way_out}.{place}"
    )


def users_line(frames: list[tuple[FrameType, int]], is_users: IsUsers) -> str:
    """To end a message with. `frames` go from the outermost to the operation."""
    lines = [(frame.f_code.co_filename, line) for frame, line in frames if _is_the_users(frame, is_users)]
    place = "".join(f"\n  {Path(file).name}:{n}: {linecache.getline(file, n).strip()}" for file, n in lines[-1:])
    in_backward = any(frame.f_globals.get("__name__") == "torch.autograd" for frame, _ in frames)
    hint = "\nIt is part of a backward pass. To see the forward line, call torch.autograd.set_detect_anomaly(True)."
    return place + hint if in_backward else place


def explain_uncaught_refusals(is_users: IsUsers) -> None:
    """For a program with its own loop, whose errors no launcher describes."""
    usual = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if message := explain_refusal(error, _IN_OWN_LOOP, is_users):
            print(f"error: {message}", file=sys.stderr)
        else:
            usual(kind, error, frames)

    sys.excepthook = excepthook


def _is_the_users(frame: FrameType, is_users: IsUsers) -> bool:
    # What torch.compile writes lies in a temporary folder, under a name of torch's.
    is_compiled = str(frame.f_globals.get("__name__")).startswith("torch.")
    return not is_compiled and is_users(frame.f_code.co_filename, str(Path.cwd()))
