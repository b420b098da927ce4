"""TRL's trainers add to their metrics inside the loss. That runs on one rank, so it hands them back for all to add."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tally:
    """One batch's."""

    metrics: dict[str, defaultdict[str, list[float]]] = field(default_factory=lambda: defaultdict(_lists))
    tokens: int = 0


@contextmanager
def tallied_apart(trainer: Any) -> Iterator[Tally | None]:
    if not hasattr(trainer, "_total_train_tokens"):
        yield None
        return
    tally, kept = Tally(), (trainer._metrics, trainer._total_train_tokens)
    trainer._metrics, trainer._total_train_tokens = tally.metrics, 0
    try:
        yield tally
    finally:
        tally.tokens = trainer._total_train_tokens
        trainer._metrics, trainer._total_train_tokens = kept


def add_tallies(trainer: Any, tallies: Iterable[Tally | None]) -> None:
    for tally in filter(None, tallies):
        trainer._total_train_tokens += tally.tokens
        for mode, metrics in tally.metrics.items():
            for name, values in metrics.items():
                trainer._metrics[mode][name] += values
            trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]


def _lists() -> defaultdict[str, list[float]]:
    return defaultdict(list)
