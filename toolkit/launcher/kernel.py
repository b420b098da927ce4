"""What is different when the launcher is a notebook's kernel."""

import os
import sys
from pathlib import Path
from typing import Any, TypeVar

from toolkit.launcher.plain_text import plain

E = TypeVar("E", bound=BaseException)


def running_shell() -> Any:
    """IPython's, or None."""
    return sys.modules["IPython"].get_ipython() if hasattr(sys.modules.get("IPython"), "get_ipython") else None


def is_in_kernel() -> bool:
    return hasattr(running_shell(), "kernel")


def notebook_name() -> str:
    """Jupyter and VS Code each tell the kernel in a way of their own, and other clients do not."""
    path = running_shell().user_global_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME", "")
    return Path(path).stem if str(path).endswith(".ipynb") else "notebook"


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
