"""Keep text as text on a terminal: no name or value can move the cursor, set a colour or forge a line."""

import re
from typing import Any, TextIO

# The control characters but for tab and newline, and the marks that reorder a line.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    """For a name or a value, which must also stay on its line."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class PlainStream:
    """Stands in for stdout or stderr, so that no message needs care of its own."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(plain(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def __eq__(self, other: object) -> bool:
        """tqdm compares streams, to clear its bar before another write."""
        return other is self or other is self.stream

    def __hash__(self) -> int:
        return hash(self.stream)


def unfiltered(stream: TextIO) -> TextIO:
    """For what steers the terminal on purpose: a progress bar, and the experiment's own prints."""
    return stream.stream if isinstance(stream, PlainStream) else stream
