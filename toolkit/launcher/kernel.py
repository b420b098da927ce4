"""What is different when the launcher is a notebook's kernel."""

import sys
from typing import Any, TypeVar

from toolkit.launcher.plain_text import plain

E = TypeVar("E", bound=BaseException)


def running_shell() -> Any:
    """IPython's, or None."""
    return sys.modules["IPython"].get_ipython() if hasattr(sys.modules.get("IPython"), "get_ipython") else None


def is_in_kernel() -> bool:
    return hasattr(running_shell(), "kernel")


def shown_briefly(error: E) -> E:
    """IPython then prints its message, and none of our frames."""
    vars(error)["_render_traceback_"] = lambda: [plain(f"{type(error).__name__}: {error}")]
    return error


class CellLine:
    """A file for a progress bar: one output of the running cell, which each write replaces. It needs no widgets."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._output = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if line := text.strip():
            self._output.update({"text/plain": line}, raw=True)

    def flush(self) -> None:
        pass
