"""A loss may call `trainer.log`, and TRL's add to their metrics. That runs on one rank, so it is handed back to all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Tally:
    """One batch's."""

    metrics: dict[str, defaultdict[str, list[float]]] = field(default_factory=lambda: defaultdict(_lists))
    tokens: int = 0
    logs: list[dict[str, Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.metrics or self.tokens or self.logs)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        self.logs.append({name: each.tolist() if isinstance(each, Tensor) else each for name, each in logs.items()})


@contextmanager
def tallied_apart(trainer: Any) -> Iterator[Tally]:
    tally, own = Tally(), vars(trainer)
    stand_ins: dict[str, Any] = {"log": tally.log}
    if "_total_train_tokens" in own:
        stand_ins |= {"_metrics": tally.metrics, "_total_train_tokens": 0}
    kept = {name: own[name] for name in stand_ins if name in own}
    own.update(stand_ins)
    try:
        yield tally
    finally:
        tally.tokens = own.get("_total_train_tokens", 0)
        del own["log"]
        own.update(kept)


def add_tallies(trainer: Any, tallies: Iterable[Tally]) -> None:
    for tally in tallies:
        if tally.tokens:
            trainer._total_train_tokens += tally.tokens
        for mode, metrics in tally.metrics.items():
            for name, values in metrics.items():
                trainer._metrics[mode][name] += values
            trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]
        for logs in tally.logs:
            trainer.log(logs)


def _lists() -> defaultdict[str, list[float]]:
    return defaultdict(list)
