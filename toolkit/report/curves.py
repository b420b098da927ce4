"""Reduce metrics.jsonl, whatever its length, to a few hundred points for each metric. No spike is lost."""

from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.record.metrics import Row, offset_before, row_batches, rows_backwards
from toolkit.record.provenance.hardware import usable_cores
from toolkit.record.values import as_number

Floats = NDArray[np.float64]
BUCKETS = 300
_MOST_PROCESSES = 8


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

    def without_first(self) -> "Curve":
        return replace(self, steps=self.steps[1:], means=self.means[1:], lows=self.lows[1:], highs=self.highs[1:])


class _Buckets:
    def __init__(self) -> None:
        self._counts, self._step_sums, self._sums = np.zeros((3, BUCKETS))
        self._lows, self._highs = np.full(BUCKETS, np.inf), np.full(BUCKETS, -np.inf)
        self._not_finite = 0
        self._first_not_finite: int | None = None

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, steps: Floats, values: Floats, last_step: int) -> None:
        finite = np.isfinite(values)
        if not finite.all():
            self._first_not_finite = self._first_not_finite if self._not_finite else int(steps[~finite][0])
            self._not_finite += int((~finite).sum())
            steps, values = steps[finite], values[finite]
        buckets = np.clip(steps * BUCKETS // (last_step + 1), 0, BUCKETS - 1).astype(int)
        self._counts += np.bincount(buckets, minlength=BUCKETS)
        self._step_sums += np.bincount(buckets, steps, BUCKETS)
        self._sums += np.bincount(buckets, values, BUCKETS)
        np.minimum.at(self._lows, buckets, values)
        np.maximum.at(self._highs, buckets, values)

    @np.errstate(over="ignore", invalid="ignore")
    def merge(self, later: "_Buckets") -> None:
        self._counts += later._counts
        self._step_sums += later._step_sums
        self._sums += later._sums
        self._lows, self._highs = np.minimum(self._lows, later._lows), np.maximum(self._highs, later._highs)
        self._first_not_finite = self._first_not_finite if self._not_finite else later._first_not_finite
        self._not_finite += later._not_finite

    def curve(self) -> Curve:
        used = self._counts > 0
        counts, lows, highs = self._counts[used], self._lows[used], self._highs[used]
        means = np.clip(np.nan_to_num(self._sums[used] / counts), lows, highs)  # a sum can round, or overflow
        return Curve(self._step_sums[used] / counts, means, lows, highs, self._not_finite, self._first_not_finite)


def read_curves(metrics: Path, until: int | None = None, bytes_per_process: int = 2**24) -> dict[str, Curve]:
    """The metrics that are numbers, in the order in which they were first logged. Up to the step `until`."""
    last = next(rows_backwards(metrics), None)
    if last is None:
        return {}
    row, _, end = last  # rows that a live run adds from here on are left out
    if until is not None and until < row["step"]:
        row, end = {"step": until}, offset_before(metrics, until + 1) + 1
    count = max(1, min(end // bytes_per_process, usable_cores(), _MOST_PROCESSES))
    cuts = [end * index // count for index in range(count + 1)]
    read = partial(_read_part, metrics, max(0, row["step"]))
    # Parsing is nearly all of the time, and holds the interpreter's lock.
    with ProcessPoolExecutor(count) if count > 1 else nullcontext() as pool:
        parts = list(pool.map(read, pairwise(cuts))) if pool else [read((0, end))]
    found: dict[str, _Buckets] = {}
    for part in parts:
        for name, buckets in part.items():
            found.setdefault(name, _Buckets()).merge(buckets)
    return {name: buckets.curve() for name, buckets in found.items()}


def _read_part(metrics: Path, last_step: int, span: tuple[int, int]) -> dict[str, _Buckets]:
    found: dict[str, _Buckets] = defaultdict(_Buckets)
    for rows in row_batches(metrics, *span):
        steps = np.array([row["step"] for row in rows], dtype=np.float64)
        for name in _names(rows):
            present, values = _column([row.get(name) for row in rows])
            if len(values):
                found[name].add(steps[present], values, last_step)
    return found


def _names(rows: list[Row]) -> list[str]:
    merged: Row = {}
    for row in rows:
        merged.update(row)
    return [name for name in merged if name not in ("step", "fingerprint")]


def _column(cells: list[Any]) -> tuple[slice | list[int], Floats]:
    """Which cells are numbers, and those numbers."""
    if set(map(type, cells)) <= {float, int}:
        with suppress(OverflowError):
            return slice(None), np.array(cells, dtype=np.float64)
    logged = ((index, as_number(cell)) for index, cell in enumerate(cells) if cell is not None)
    numbers = {index: number for index, number in logged if number is not None}
    return list(numbers), np.array(list(numbers.values()), dtype=np.float64)
