"""metrics.jsonl: one row for each step, in order. Only `rows` reads the whole file."""

import bisect
import json
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def storable(value: Any) -> Any:
    """JSON has no NaN or infinity, and strict readers reject Python's spelling of them; store them as text."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def parse_row(line: bytes) -> Row | None:
    """None for a line that a kill or a full disk tore."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int) else None


def rows(path: Path) -> Iterator[Row]:
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse_row, file))


def rows_from(path: Path, step: int) -> Iterator[Row]:
    """The rows from `step` on, found by bisection."""
    with path.open("rb") as file:

        def rows_after(offset: int) -> Iterator[Row]:
            if file.seek(offset):
                file.readline()
            return filter(None, map(parse_row, file))

        def is_reached(offset: int) -> bool:
            return bool(next(rows_after(offset), {"step": step})["step"] >= step)

        offset = bisect.bisect_left(range(path.stat().st_size), True, key=is_reached)
        yield from (row for row in rows_after(max(0, offset - 1)) if row["step"] >= step)


def replay_mismatch(recorded: Row, replayed: Row) -> str | None:
    """How a replayed step differs from its record in its weights or, if it has none, in its losses.

    Any other value may be a timing, or be logged again after the loop, which a rank cannot tell.
    """
    if recorded.get("step") != replayed["step"]:
        return "the original ended before it"
    telling = [name for name in replayed if name.endswith("loss") or name == "fingerprint"]
    differing = [name for name in telling if name in recorded and recorded[name] != replayed[name]]
    if "fingerprint" in replayed and "fingerprint" not in differing:
        return None
    return "; ".join(f"{name} was {recorded[name]}, is {replayed[name]}" for name in differing) or None


def rows_backwards(path: Path) -> Iterator[tuple[Row, int, int]]:
    """Each whole row from the last to the first, with the offsets at which it starts and ends."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        window = mmap.PAGESIZE
        while end > 0:
            begin = file.seek(max(0, end - window))
            lines = file.read(end - begin).splitlines(keepends=True)
            # The window's first line may lack its beginning; the next, wider window gets it whole.
            for line in reversed(lines[1:] if begin else lines):
                if row := parse_row(line):
                    yield row, end - len(line), end
                end -= len(line)
            end = min(end, begin + len(lines[0])) if begin and lines else 0
            window *= 2


class MetricsWriter:
    def __init__(self, path: Path, last_row: Row | None = None) -> None:
        """Go on after `last_row`, a checkpoint's: rows of later steps are dropped, since they will be run again."""
        self._step, self._start, end = -1, 0, 0
        if last_row is not None:
            kept = (found for found in rows_backwards(path) if found[0]["step"] <= last_row["step"])
            row, self._start, end = next(kept, ({"step": -1}, 0, 0))
            self._step = row["step"]
        self._file = path.open("ab")
        self._end = self._file.truncate(end)
        if last_row is not None and self._step != last_row["step"]:
            self.write(last_row)

    def write(self, row: Row) -> None:
        """Append `row`, or replace the last row if that is of the same step."""
        if row["step"] == self._step:
            self._end = self._file.truncate(self._start)
        self._step, self._start = row["step"], self._end
        self._end += self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
