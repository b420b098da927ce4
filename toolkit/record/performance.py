"""performance.jsonl: how fast a run went and how much memory it took. Nothing compares it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Self

from toolkit.record.files import now
from toolkit.record.folder import Attempt, RunFolder
from toolkit.record.metrics import MetricsWriter, Row, rows_backwards
from toolkit.record.values import spell_bytes, spell_rate, spell_seconds

# A row's figures for the steps since the row before it.
FIGURES = ("step_seconds", "samples_per_second", "data_wait_seconds", "peak_memory_gib")


@dataclass(frozen=True)
class Performance:
    """What some steps took in all. The wait and the memory are those of the rank with the most."""

    steps: int = 0
    seconds: float = 0.0
    samples: int = 0
    data_wait_seconds: float = 0.0
    peak_memory_bytes: int = 0

    def __add__(self, other: Self) -> "Performance":
        return self._combined(other, 1)

    def __sub__(self, earlier: Self) -> "Performance":
        return self._combined(earlier, -1)

    def _combined(self, other: Self, sign: int) -> "Performance":
        return Performance(
            self.steps + sign * other.steps,
            self.seconds + sign * other.seconds,
            self.samples + sign * other.samples,
            self.data_wait_seconds + sign * other.data_wait_seconds,
            max(self.peak_memory_bytes, other.peak_memory_bytes),
        )

    def figures(self) -> dict[str, float]:
        """Means for one step. Without a loader, nothing is known of samples."""
        if not (self.steps and self.seconds):
            return {}
        found = {"step_seconds": self.seconds / self.steps, "peak_memory_gib": self.peak_memory_bytes / 2**30}
        if self.samples:
            found["samples_per_second"] = self.samples / self.seconds
            found["data_wait_seconds"] = self.data_wait_seconds / self.steps
        return {name: float(f"{found[name]:.5g}") for name in FIGURES if name in found}

    def spelled(self) -> dict[str, str]:
        """The figures for people, by their titles."""
        if not (figures := self.figures()):
            return {}
        found = {"step time": spell_seconds(figures["step_seconds"])}
        if self.samples:
            found["samples/s"] = spell_rate(figures["samples_per_second"])
            found["data wait"] = f"{min(1, self.data_wait_seconds / self.seconds):.0%}"
        return found | {"peak memory": spell_bytes(self.peak_memory_bytes)}


class PerformanceWriter:
    """Each row also has the run's totals, so that a reader needs only the last."""

    def __init__(self, path: Path, restored_step: int) -> None:
        """Steps after `restored_step` will be run again, and count once. When and how high they went is kept."""
        last = _last_row(path)
        kept = next((row for row, _, _ in rows_backwards(path) if row["step"] <= restored_step), None)
        peak = _total(last).peak_memory_bytes
        self._total = replace(_total(kept or {}), peak_memory_bytes=peak)
        self._earlier_times: list[str] = last.get("times", [])
        self._writer = MetricsWriter(path, kept)

    def write(self, step: int, stretch: Performance) -> None:
        self._total += stretch
        times = [*self._earlier_times, now()]
        self._writer.write({"step": step, **stretch.figures(), "total": asdict(self._total), "times": times})


def performance_file(folder: RunFolder) -> Path:
    return folder.part("performance.jsonl")


def read_performance(folder: RunFolder) -> Performance | None:
    last = _last_row(performance_file(folder))
    return _total(last) if last else None


def durations(folder: RunFolder, attempts: Sequence[Attempt], is_running: bool) -> list[float | None]:
    """Each attempt's seconds. One that was killed counts up to its last row, and is None if it left none."""
    times = _last_row(performance_file(folder)).get("times", []) + [now()] * is_running
    found: list[float | None] = []
    for attempt, following in zip_longest(attempts, attempts[1:]):
        own = [time for time in times if attempt.started <= time and not (following and following.started <= time)]
        began, ended = datetime.fromisoformat(attempt.started), attempt.ended or max(own, default=None)
        found.append((datetime.fromisoformat(ended) - began).total_seconds() if ended else None)
    return found


def _last_row(path: Path) -> Row:
    return next((row for row, _, _ in rows_backwards(path)), {})


def _total(row: Row) -> Performance:
    return Performance(**row.get("total", {}))
