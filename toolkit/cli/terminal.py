"""Print lines and tables as plain text, in any locale."""

import codecs
import io
import sys
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from toolkit.launcher.plain_text import PlainStream, printable


@contextmanager
def plain_output() -> Iterator[None]:
    """Whatever is printed meanwhile has its control characters spelt out."""
    _print_in_any_locale()
    out, errors = (cast(TextIO, stream and PlainStream(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(errors):
        yield


def _print_in_any_locale() -> None:
    """From now on, stdout spells out a character that its encoding lacks, as stderr does."""

    def spell(error: Any) -> tuple[str | bytes, int]:
        try:
            return codecs.lookup_error("surrogateescape")(error)  # a file name's own bytes
        except UnicodeError:
            return codecs.backslashreplace_errors(error)

    codecs.register_error("toolkit.spell", spell)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="toolkit.spell")


def say(line: str = "", stream: TextIO | None = None) -> None:
    print(printable(line), file=stream)


def say_table(rows: Sequence[Sequence[str]], to_the_right: Collection[int] = ()) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (gaps[i] + cell if i in to_the_right else cell + gaps[i] for i, cell in enumerate(row))
        say("  ".join(padded).rstrip())


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
