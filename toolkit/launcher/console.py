"""Show a run's progress: a bar on a terminal or in a notebook, plain lines elsewhere, or the log file alone."""

import contextlib
import math
import sys
import textwrap
import threading
import time
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from toolkit.launcher.kernel import CellLine, is_in_kernel
from toolkit.launcher.plain_text import plain, printable, unfiltered
from toolkit.launcher.stopping import in_main_thread
from toolkit.record.anchor import Anchor
from toolkit.record.files import now
from toolkit.record.metrics import Row
from toolkit.record.performance import Performance
from toolkit.record.values import spell_bytes, spell_seconds

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_NOTABLE_LINES = 0.5
_SCREEN = threading.Lock()
# What a thread's run is called on the screen, in place of its folder's name.
RUN_LABEL: ContextVar[str] = ContextVar("run_label")


def format_metrics(row: Row) -> str:
    shown = ((key, value) for key, value in row.items() if key not in ("step", "fingerprint"))
    return "  ".join(printable(f"{key} {_short(value)}") for key, value in shown)


def _short(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else textwrap.shorten(str(value), 40, placeholder="...")


class LogFolder:
    """Logs go with their folder if it is moved. A failure to write one never stops a run."""

    def __init__(self, path: Path) -> None:
        self._anchor: Anchor | None = None
        with contextlib.suppress(OSError):
            self._anchor = Anchor(path)

    def append(self, name: str, text: str) -> None:
        if self._anchor is None:
            return
        with (
            contextlib.suppress(OSError),
            (self._anchor.path / name).open("a", encoding="utf-8", errors="replace") as file,
        ):
            file.write(text)


class Console:
    """Whatever is said also goes to `log`. A closed terminal or a full disk never stops a run from here."""

    def __init__(self, style: str, log: Path) -> None:
        self._style = ("bar" if sys.stderr.isatty() or is_in_kernel() else "plain") if style == "auto" else style
        self._logs, self._log_name = LogFolder(log.parent), log.name
        self._bar: Any = None
        self._last_line = 0.0
        # What the steps had taken at the first line, and at the last.
        self._warm_up: Performance | None = None
        self._shown = Performance()
        # Runs that threads launch share one screen.
        self._label = "" if in_main_thread() else f"[{printable(RUN_LABEL.get(log.parent.parent.name))}] "

    def say(self, text: str) -> None:
        self.log(text)
        self.echo(plain(text) + "\n")

    def log(self, text: str) -> None:
        self._logs.append(self._log_name, f"{now()} {plain(text)}\n")

    def echo(self, text: str, stream: TextIO | None = None) -> None:
        """As it is, since the experiment's own prints may have colours and bars."""
        if self._style == "file":
            return
        stream = unfiltered(stream or sys.stdout)
        text = textwrap.indent(text, self._label)
        with _SCREEN, contextlib.suppress(OSError), tqdm.external_write_mode(stream, nolock=True):
            try:
                stream.write(text)
            except UnicodeEncodeError:
                stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
            stream.flush()

    def progress(self, row: Row, total: int, notable: bool, so_far: Performance) -> None:
        """`notable` marks a row that has more than the one before it, such as an evaluation."""
        pause = _SECONDS_BETWEEN_NOTABLE_LINES if notable else _SECONDS_BETWEEN_LINES
        due = row["step"] == total or time.monotonic() - self._last_line > pause
        line = f"step {row['step']}/{total}  {format_metrics(row)}"
        if due:
            self._last_line = time.monotonic()
            pace = self._pace(so_far, total - row["step"])
            (self.say if self._style == "plain" else self.log)(f"{line.rstrip()}  |  {pace}")
        if self._style == "bar":
            with _SCREEN:
                self._advance_bar(row, total, so_far)
            if due and notable:
                self.echo(line + "\n")

    def _pace(self, so_far: Performance, steps_left: int) -> str:
        """The rate is that since the last line. The time left goes by all steps but the first, which is slow."""
        figures = (so_far - self._shown).spelled()
        self._shown, self._warm_up = so_far, self._warm_up or so_far
        if (steady := so_far - self._warm_up).steps and steps_left:
            figures["time left"] = spell_seconds(math.ceil(steps_left * steady.seconds / steady.steps))
        return "  ".join(f"{title} {text}" for title, text in figures.items())

    def _advance_bar(self, row: Row, total: int, so_far: Performance) -> None:
        if self._bar is None:
            place: Any = CellLine() if is_in_kernel() else unfiltered(sys.stderr)
            self._bar = tqdm(
                desc=self._label.strip(),
                total=total,
                initial=row["step"],
                unit="step",
                dynamic_ncols=not is_in_kernel(),
                leave=is_in_kernel(),
                file=place,
            )
        self._bar.total = total  # a later loop raises it
        memory = f"peak memory {spell_bytes(so_far.peak_memory_bytes)}"
        self._bar.set_postfix_str(f"{format_metrics(row)}  {memory}".lstrip(), refresh=False)
        self._bar.update(row["step"] - self._bar.n)

    def close(self) -> None:
        self._warm_up, self._shown = None, Performance()
        if self._bar is not None:
            with _SCREEN:
                self._bar.close()
            self._bar = None
