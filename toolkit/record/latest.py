"""The latest value of each metric, without parsing the rows that can add nothing."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from toolkit.record.metrics import Row, parse_row

_FIRST_BLOCK, _LARGEST_BLOCK = 2**10, 2**18


def latest_metrics(metrics: Path, at_checkpoint: Row) -> Row:
    """A checkpoint holds the latest values up to its step, so only later rows are read."""
    search = _Search(at_checkpoint.get("step", 0))
    for block in _blocks_backwards(metrics):
        search.read(block)
        first = parse_row(block[: block.find(b"\n") + 1])
        if first and first["step"] <= search.first_step:
            break
    return at_checkpoint | search.found


class _Search:
    def __init__(self, first_step: int) -> None:
        self.first_step = first_step
        self.found: Row = {}
        self._known: list[bytes] = []

    def read(self, lines: bytes) -> None:
        """Counting bytes is a hundred times as quick as parsing, and tells whether any row has a new name."""
        if self._known and lines.count(b'":') == sum(map(lines.count, self._known)):
            return
        middle = lines.rfind(b"\n", 0, len(lines) // 2) + 1 or lines.find(b"\n", 0, -1) + 1
        if middle:
            self.read(lines[middle:])
            self.read(lines[:middle])
        elif (row := parse_row(lines)) and row["step"] >= self.first_step:
            self.found = row | self.found
            self._known = [f"{json.dumps(name)}:".encode() for name in self.found]


def _blocks_backwards(path: Path) -> Iterator[bytes]:
    """Each block begins at the start of a line."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end, size = file.seek(0, os.SEEK_END), _FIRST_BLOCK
        while end > 0:
            begin = file.seek(max(0, end - size))
            block = file.read(end - begin)
            start = (block.find(b"\n") + 1 or len(block)) if begin else 0
            if start < len(block) or not begin:
                yield block[start:]
                end = begin + start
                size = min(size, _LARGEST_BLOCK // 2)
            size *= 2
