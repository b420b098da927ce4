"""Tell the user how their data was read, where a file leaves room for a choice."""

import sys
from functools import cache


@cache
def notify(text: str) -> None:
    """Once, though a corpus is read several times."""
    print(text, file=sys.stderr)
