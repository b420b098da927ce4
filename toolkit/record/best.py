"""A run's main metric, and its best value."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from toolkit.config.keys import Config
from toolkit.config.metric_names import HIGHER, LOWER
from toolkit.config.toolkit_keys import CheckpointKeys
from toolkit.record.checkpoints import Checkpoint, cost, of_the_latest_loop
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row, lowest_row
from toolkit.record.values import as_number, spell_metric

# In a checkpoint's index: the best of the steps before it, so that a reader needs no other checkpoint.
EARLIER_BEST = "earlier_best"
_HELD_OUT = r"(val|valid|validation|eval|dev)[/_.](.*[/_.])?"
# Names that leave no doubt about which way is better, in the order in which they stand in.
_STAND_INS = [
    (re.compile(f"{_HELD_OUT}{HIGHER}"), "max"),
    (re.compile(f"{_HELD_OUT}{LOWER}"), "min"),
    (re.compile(r"(train[/_.])?reward"), "max"),
    (re.compile(r"(train[/_.])?loss"), "min"),
]


@dataclass(frozen=True)
class Best:
    metric: str
    value: float
    step: int
    # "min" or "max".
    mode: str
    # `checkpoint.best_metric` was never logged, so the best checkpoint is the last, and this is a latest value.
    is_latest: bool = False

    @property
    def cost(self) -> float:
        """Lower is better."""
        return self.value if self.mode == "min" else -self.value

    def __str__(self) -> str:
        found = f"{self.metric} {spell_metric(self.value)}"
        return f"{found}, its latest value" if self.is_latest else f"{found} at step {self.step}"

    def rank(self, main: str | None) -> tuple[bool, str, float]:
        """Sorts the best first. Values of different metrics say nothing about each other, so `main` leads."""
        return self.metric != main, self.metric, self.cost


def main_metric(runs: Iterable[tuple[Best | None, Row]]) -> str | None:
    """Of several runs, each given by its best and latest values. A stand-in counts for every run that logged it."""
    runs = list(runs)
    chosen = Counter(best.metric for best, _ in runs if best and not best.is_latest)
    stand_ins = dict.fromkeys(best.metric for best, _ in runs if best)
    votes = chosen or Counter(name for name in stand_ins for _, latest in runs if name in latest)
    return votes.most_common(1)[0][0] if votes else None


def find_best(folder: RunFolder, settings: CheckpointKeys, newest_first: list[Checkpoint], latest: Row) -> Best | None:
    """Each improvement is saved, so only the rows after the newest checkpoint are searched. `latest` has `step`."""
    metric, mode = settings.best_metric, settings.best_mode
    if metric is None or metric not in latest:
        return _stand_in(latest)
    found = [best_so_far(settings, newest_first)]
    newest = next((each for each in newest_first if each.index), None)
    saved, earlier_loops = (newest.step, newest.earlier_loops) if newest else (-1, [])
    if latest["step"] > saved or not found[0]:
        after = saved if found[0] else max(earlier_loops, default=-1)
        found.append(lowest_row(folder.metrics, metric, 1 if mode == "min" else -1, after + 1))
    row = better(settings, *found)
    return Best(metric, row[metric], row["step"], mode) if row else None


def best_so_far(settings: CheckpointKeys, newest_first: list[Checkpoint]) -> Row:
    """The best step and its value, up to the newest of these checkpoints. Empty if there is none."""
    found = []
    for checkpoint in of_the_latest_loop(newest_first):
        found.append(checkpoint.own_row)
        note = checkpoint.index.get(EARLIER_BEST)
        if note and note == note_on_best(settings, note["row"]):  # a resume may choose another metric
            return better(settings, note["row"], *found)
    return better(settings, *found)


def note_on_best(settings: CheckpointKeys, row: Row) -> Config:
    return {"metric": settings.best_metric, "mode": settings.best_mode, "row": row}


def better(settings: CheckpointKeys, *rows: Row) -> Row:
    """The step and value of the best of `rows`. The earlier step wins a tie."""
    rated = [(rating, row["step"], row) for row in rows if (rating := cost(row, settings)) is not None]
    if not rated:
        return {}
    row = min(rated, key=lambda each: each[:2])[2]
    return {name: row[name] for name in ("step", settings.best_metric) if name}


def _stand_in(latest: Row) -> Best | None:
    for pattern, mode in _STAND_INS:
        for name in filter(pattern.fullmatch, latest):
            if (value := as_number(latest[name])) is not None:
                return Best(name, value, latest["step"], mode, is_latest=True) if math.isfinite(value) else None
    return None
