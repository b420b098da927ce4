"""metrics.jsonl: one row for each step, in order. No other module opens it.

A line is a row if it ends in a newline and holds a JSON object with a whole `step`. Any other line was torn by a kill
or a full disk, or is being written, and is passed over. A missing file has no rows.
"""

import bisect
import io
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

Row = dict[str, Any]
# A row, and the offsets at which its line starts and ends.
PlacedRow = tuple[Row, int, int]

# From a run's second `run.steps` loop on, a row has the loop's number under this name.
LOOP = "loop"
_SMALLEST_BLOCK, _BLOCK = 2**10, 2**17
_FINGERPRINT = b'"fingerprint": "'


def storable(value: Any) -> Any:
    """JSON has no NaN or infinity, and strict readers reject Python's spelling of them; store them as text."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def rows(path: Path) -> Iterator[Row]:
    for batch in row_batches(path):
        yield from batch


def row_batches(path: Path, begin: int = 0, end: float = math.inf) -> Iterator[list[Row]]:
    """The rows that start from the offset `begin` up to `end`, some hundreds at a time."""
    with _open(path) as file:
        _seek_line(file, begin)
        while file.tell() < end and (block := file.read(int(min(_BLOCK, end - file.tell())))):
            yield _parse_lines(block if block.endswith(b"\n") else block + file.readline())


def rows_from(path: Path, step: int) -> Iterator[Row]:
    return (row for row, _, _ in rows_forwards(path, offset_before(path, step)) if row["step"] >= step)


def rows_forwards(path: Path, begin: int) -> Iterator[PlacedRow]:
    """The rows that start at the offset `begin` or later."""
    with _open(path) as file:
        yield from _placed(file, _seek_line(file, begin))


def rows_backwards(path: Path) -> Iterator[PlacedRow]:
    for block, begin in _blocks_backwards(path):
        yield from reversed(list(_placed(io.BytesIO(block), begin)))


def last_step(path: Path) -> int:
    return next((row["step"] for row, _, _ in rows_backwards(path)), 0)


def is_followed_by_a_loop(path: Path, step: int) -> bool:
    """Whether the step after this one is in a later `run.steps` loop."""
    found = rows_from(path, step)
    return begins_a_loop(next(found, {}), next(found, {}))


def begins_a_loop(earlier: Row, row: Row) -> bool:
    return LOOP in row and row[LOOP] != earlier.get(LOOP)


def offset_before(path: Path, step: int) -> int:
    """Where the last row before `step` starts, or 0. It is found by bisection."""
    with _open(path) as file:

        def is_reached(offset: int) -> bool:
            following = next(_placed(file, _seek_line(file, offset)), None)
            return following is None or following[0]["step"] >= step

        return max(0, bisect.bisect_left(range(file.seek(0, os.SEEK_END)), True, key=is_reached) - 1)


def latest_metrics(path: Path, at_checkpoint: Row) -> Row:
    """The latest value of each metric. A checkpoint holds those up to its step, so only later rows are read."""
    first_step: int = at_checkpoint.get("step", 0)
    found: Row = {}
    known: list[bytes] = []

    def search(lines: bytes) -> None:
        nonlocal found, known
        # Counting bytes is a hundred times as quick as parsing, and tells whether any row has a new name.
        if known and lines.count(b'":') == sum(map(lines.count, known)):
            return
        if middle := lines.rfind(b"\n", 0, len(lines) // 2) + 1 or lines.find(b"\n", 0, -1) + 1:
            search(lines[middle:])
            search(lines[:middle])
        elif (row := _parse(lines)) and row["step"] >= first_step:
            found = row | found
            known = [f"{json.dumps(name)}:".encode() for name in found]

    for block, _ in _blocks_backwards(path):
        search(block)
        first = _parse(block[: block.find(b"\n") + 1])
        if first and first["step"] <= first_step:
            break
    return at_checkpoint | found


def lowest_row(path: Path, name: str, sign: int, first_step: int) -> Row:
    """The earliest row from `first_step` on in which `sign` times the metric is lowest. Empty if it is no number."""
    # A search of the bytes is many times as quick as parsing. Within a text, these quotes would be escaped.
    logged = re.compile(re.escape(f" {json.dumps(name)}: ".encode()) + rb"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
    lowest: Row = {}
    with _open(path) as file:
        _seek_line(file, offset_before(path, first_step))
        while block := file.read(_BLOCK) + file.readline():
            for match in sorted(logged.finditer(block), key=lambda match: sign * float(match[1])):
                row = _parse(block[block.rfind(b"\n", 0, match.start()) + 1 : block.find(b"\n", match.end()) + 1])
                if row and row["step"] >= first_step:
                    lowest = row if not lowest or sign * row[name] < sign * lowest[name] else lowest
                    break
    return lowest


def unequal_rows(a: Path, b: Path, trust_fingerprints: bool = False) -> Iterator[tuple[Row, Row]]:
    """Both files' rows of each step that they spell differently, unless trusted fingerprints say that it is equal."""
    with _open(a) as file_a, _open(b) as file_b:
        _skip_equal_blocks(file_a, file_b)
        line_a, line_b = file_a.readline(), file_b.readline()
        while line_a and line_b:
            # Parsing is nearly all of the cost, so it is kept for the lines that need it.
            if line_a != line_b and not (trust_fingerprints and _share_step_and_fingerprint(line_a, line_b)):
                row_a, row_b = _parse(line_a), _parse(line_b)
                if not row_a or (row_b and row_a["step"] < row_b["step"]):
                    line_a = file_a.readline()
                    continue
                if not row_b or row_b["step"] < row_a["step"]:
                    line_b = file_b.readline()
                    continue
                yield row_a, row_b
            line_a, line_b = file_a.readline(), file_b.readline()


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


def _is_row(content: Any) -> bool:
    return type(content) is dict and type(content.get("step")) is int


def _parse(line: bytes) -> Row | None:
    try:
        row: Row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and _is_row(row) else None


def _parse_lines(lines: bytes) -> list[Row]:
    with suppress(ValueError):  # one call for many rows takes half the time
        parsed: list[Row] = json.loads(b"[" + lines[:-1].replace(b"\n", b",") + b"]")
        if len(parsed) == lines.count(b"\n") and all(map(_is_row, parsed)):
            return parsed
    return list(filter(None, map(_parse, io.BytesIO(lines))))


def _placed(lines: BinaryIO, offset: int) -> Iterator[PlacedRow]:
    for line in lines:
        if row := _parse(line):
            yield row, offset, offset + len(line)
        offset += len(line)


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except FileNotFoundError:
        return io.BytesIO()


def _seek_line(file: BinaryIO, offset: int) -> int:
    """Go to the first line that starts at `offset` or later."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()
    return file.tell()


def _blocks_backwards(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each block begins at the start of a line, and comes with that offset."""
    with _open(path) as file:
        end, size = file.seek(0, os.SEEK_END), _SMALLEST_BLOCK
        while end > 0:
            begin = _seek_line(file, max(0, end - size))
            if begin < end:
                yield file.read(end - begin), begin
                end, size = begin, min(size, _BLOCK)
            size *= 2


def _skip_equal_blocks(a: BinaryIO, b: BinaryIO) -> None:
    end = 0
    while (block := a.read(_BLOCK) + a.readline()).endswith(b"\n") and block == b.read(len(block)):
        end += len(block)
    a.seek(end)
    b.seek(end)


def _share_step_and_fingerprint(a: bytes, b: bytes) -> bool:
    start = a.rfind(_FINGERPRINT)
    fingerprint = a[start : a.find(b'"', start + len(_FINGERPRINT)) + 1] if start >= 0 else b""
    return bool(fingerprint) and fingerprint in b and b.startswith(a[: a.find(b",") + 1])
