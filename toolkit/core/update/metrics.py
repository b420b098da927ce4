"""The numbers that a loss function returns. They stay on the device until all of an update's can be read at once."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from toolkit.errors import ToolkitError
from toolkit.parallel.stats import stacked
from toolkit.parallel.world import World

# For each micro-batch its metrics, with None for one that is among the numbers on the device.
Rows = dict[int, dict[str, float | None]]


class Metrics:
    """Of this rank's micro-batches."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.rows: Rows = {}
        self._numbers: list[Tensor] = []

    def add(self, index: int, metrics: dict[str, Any]) -> None:
        """They are copied, since a compiled model may write its next results to the same memory."""
        row = self.rows[index] = {
            name: None if self._world.holds(each) else _float(each) for name, each in metrics.items()
        }
        if on_device := [metrics[name] for name, value in row.items() if value is None]:
            self._numbers.append(stacked(on_device))

    def read(self) -> dict[int, dict[str, float]]:
        """It waits for the device."""
        numbers = iter(self.numbers().tolist())
        return {
            index: {name: next(numbers) if value is None else value for name, value in row.items()}
            for index, row in self.rows.items()
        }

    def numbers(self) -> Tensor:
        return (torch.cat(self._numbers) if self._numbers else torch.empty(0, device=self._world.device)).double()


def weighted_means(by_rank: Iterable[tuple[Rows, list[float]]], shares: list[float]) -> dict[str, float]:
    """Summed in micro-batch order. A batch in which nothing has weight has a loss of 0."""
    everyones = {}
    for rows, numbers in by_rank:
        read = iter(numbers)
        for index, row in rows.items():
            everyones[index] = {name: next(read) if value is None else value for name, value in row.items()}
    terms: dict[str, list[tuple[float, float]]] = {"loss": []}
    for index in sorted(everyones):
        for name, value in everyones[index].items():
            terms.setdefault(name, []).append((shares[index], value))
    return {
        name: sum(share * value for share, value in pairs) / sum(share for share, _ in pairs) if pairs else 0.0
        for name, pairs in terms.items()
    }


def as_metrics(result: Any) -> dict[str, Any]:
    metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(metrics.get("loss"), Tensor):
        found = f"a dict with the keys {list(result)}" if isinstance(result, Mapping) else type(result).__name__
        raise ToolkitError(
            f"The loss function must return a tensor, or a dict with one under 'loss', but gave {found}."
        )
    for name, value in metrics.items():
        if (isinstance(value, Tensor) and value.numel() != 1) or not hasattr(value, "__float__"):
            found = f"has the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {type(value).__name__}"
            raise ToolkitError(f"The loss function's '{name}' {found}, but must be one number: return its mean.")
    return metrics


def _float(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)
