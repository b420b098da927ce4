"""Reduce metrics.jsonl, whatever its length, to a few hundred points for each metric. No spike is lost."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.record.metrics import Row, parse_row, rows_backwards
from toolkit.record.values import as_number

Floats = NDArray[np.float64]
BUCKETS = 300
_BLOCK = 2**19


@dataclass(frozen=True)
class Curve:
    """Each point stands for a run of steps: their mean step, and their mean, lowest and highest value."""

    steps: Floats
    means: Floats
    lows: Floats
    highs: Floats
    # How many values were NaN or infinite, and the step of the first.
    not_finite: int
    first_not_finite: int | None


class _Buckets:
    def __init__(self) -> None:
        self._counts, self._step_sums, self._sums = np.zeros((3, BUCKETS))
        self._lows, self._highs = np.full(BUCKETS, np.inf), np.full(BUCKETS, -np.inf)
        self._not_finite = 0
        self._first_not_finite: int | None = None

    def add(self, steps: Floats, values: Floats, last_step: int) -> None:
        finite = np.isfinite(values)
        if not finite.all():
            self._first_not_finite = self._first_not_finite if self._not_finite else int(steps[~finite][0])
            self._not_finite += int((~finite).sum())
            steps, values = steps[finite], values[finite]
        # A live run has rows beyond `last_step` by now.
        buckets = np.clip(steps * BUCKETS // (last_step + 1), 0, BUCKETS - 1).astype(int)
        self._counts += np.bincount(buckets, minlength=BUCKETS)
        self._step_sums += np.bincount(buckets, steps, BUCKETS)
        self._sums += np.bincount(buckets, values, BUCKETS)
        np.minimum.at(self._lows, buckets, values)
        np.maximum.at(self._highs, buckets, values)

    def curve(self) -> Curve:
        used = self._counts > 0
        counts, lows, highs = self._counts[used], self._lows[used], self._highs[used]
        means = np.clip(self._sums[used] / counts, lows, highs)  # a sum can round, or overflow
        return Curve(self._step_sums[used] / counts, means, lows, highs, self._not_finite, self._first_not_finite)


def read_curves(metrics: Path) -> dict[str, Curve]:
    """The metrics that are numbers, in the order in which they were first logged."""
    last = next(rows_backwards(metrics), None)
    if last is None:
        return {}
    found: dict[str, _Buckets] = {}
    for rows in _row_blocks(metrics):
        steps = np.array([row["step"] for row in rows], dtype=np.float64)
        for name in _names(rows):
            present, values = _column([row.get(name) for row in rows])
            if len(values):
                with np.errstate(over="ignore", invalid="ignore"):
                    found.setdefault(name, _Buckets()).add(steps[present], values, max(0, last[0]["step"]))
    return {name: buckets.curve() for name, buckets in found.items()}


def _row_blocks(path: Path) -> Iterator[list[Row]]:
    with path.open("rb") as file:
        while lines := file.readlines(_BLOCK):
            try:  # one call for many rows takes half the time
                rows = json.loads(b"[" + b",".join(lines) + b"]")
                whole = lines[-1].endswith(b"\n") and all(type(row["step"]) is int for row in rows)
            except (ValueError, LookupError, TypeError):
                whole = False
            yield rows if whole else list(filter(None, map(parse_row, lines)))


def _names(rows: list[Row]) -> list[str]:
    merged: Row = {}
    for row in rows:
        merged.update(row)
    return [name for name in merged if name not in ("step", "fingerprint")]


def _column(cells: list[Any]) -> tuple[slice | list[int], Floats]:
    """Which cells are numbers, and those numbers."""
    if set(map(type, cells)) == {float}:
        return slice(None), np.array(cells)
    logged = ((index, as_number(cell)) for index, cell in enumerate(cells) if cell is not None)
    numbers = {index: number for index, number in logged if number is not None}
    return list(numbers), np.array(list(numbers.values()), dtype=np.float64)
