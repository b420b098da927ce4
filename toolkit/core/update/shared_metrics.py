"""Give torchmetrics the values of one process: every rank repeats all ranks' calls of a metric, in the items' order."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.core.context import Context
from toolkit.core.tensors import map_tensors
from toolkit.core.variables.snapshot import Snapshot
from toolkit.errors import ToolkitError
from toolkit.parallel.objects import Serialized, gather_objects

_METHODS = ("update", "forward", "reset")


def metric_types() -> tuple[type, ...]:
    library = sys.modules.get("torchmetrics")
    return (library.Metric, library.MetricCollection) if library else ()


class SharedMetrics:
    """During one update or map. Only an item's first run counts."""

    def __init__(self, context: Context, metrics: dict[str, Any]) -> None:
        self._context, self._metrics = context, metrics
        self.names = frozenset(self._metrics)
        self._calls: dict[int, list[Serialized]] = {}
        self._current: list[Serialized] = []
        self._is_nested = False

    def begin_item(self, index: int, counts: bool = True) -> None:
        if self._metrics:
            self._current = [] if index in self._calls or not counts else self._calls.setdefault(index, [])

    @contextmanager
    def counting(self, names_by_rank: Sequence[frozenset[str]], runs_items_twice: bool = False) -> Iterator[None]:
        """All ranks enter it together."""
        context, is_replayed = self._context, len(names_by_rank) > 1 or runs_items_twice
        before = Snapshot(context.own_code, self._metrics if is_replayed else {}, context.model_tensors(), glance=True)
        before.keep_copies()
        usual = [(metric, method, vars(metric).get(method)) for metric in self._metrics.values() for method in _METHODS]
        for name, metric in self._metrics.items():
            for method in _METHODS:
                vars(metric)[method] = partial(self._call, is_replayed, name, method, getattr(metric, method))
        try:
            yield
        finally:
            for metric, method, own in usual:
                vars(metric).pop(method) if own is None else vars(metric).update({method: own})
        if is_replayed:
            before.undo(before.changes())
            self._replay(frozenset.intersection(*names_by_rank))

    def _call(
        self, is_kept: bool, name: str, method: str, usual: Callable[..., Any], *given: Any, **options: Any
    ) -> Any:
        if self._is_nested:
            return usual(*given, **options)
        # As they arrive on another rank, since a sum's rounding depends on the strides.
        given, options = map_tensors(Tensor.contiguous, (given, options))
        if is_kept:
            self._current.append(Serialized.of((name, method, given, options), self._context.world.device))
        self._is_nested = True
        try:
            return usual(*given, **options)
        finally:
            self._is_nested = False

    def _replay(self, common: frozenset[str]) -> None:
        own: Any = {(index, number): each for index, calls in self._calls.items() for number, each in enumerate(calls)}
        everyones = gather_objects(self._context.world, "the calls of metrics", own)
        with torch.no_grad(), self._context.precision.computing():
            for key in sorted(everyones):
                name, method, given, options = everyones[key].load()
                if name not in common:
                    raise ToolkitError(
                        f"Only some ranks have the metric '{name}', so it would see only their share. Make it on all "
                        f"ranks.{self._context.own_code.here()}"
                    )
                getattr(self._metrics[name], method)(*given, **options)


class MetricFinder:
    """Looking takes longer than a small model's step, so what was found stands until another metric is made."""

    def __init__(self) -> None:
        self._found: dict[object, dict[str, Any]] = {}
        self._is_counting = False

    def reached_by(self, context: Context, site: str, functions: dict[str, Any], looks_anew: bool) -> dict[str, Any]:
        if not (context.is_exact and (kinds := metric_types())):
            return {}
        if not self._is_counting:
            self._is_counting, kinds[0].__new__ = True, self._new  # type: ignore[assignment,method-assign]
        key = site, getattr(functions["self"], "__code__", None)
        if looks_anew or key not in self._found:
            self._found[key] = _find(context, functions)
        return self._found[key]

    def _new(self, kind: type, *_: Any, **__: Any) -> Any:
        self._found.clear()
        return object.__new__(kind)


def _find(context: Context, functions: dict[str, Any]) -> dict[str, Any]:
    kinds = metric_types()
    parts = {name: part for key, module in context.modules.items() for name, part in module.named_modules(prefix=key)}
    snapshot = Snapshot(context.own_code, functions, {id(each) for each in parts.values()}, glance=True)
    others = {snapshot.name_of(each): each for kind in kinds for each in snapshot.of_type(kind)}
    found = {name: part for name, part in parts.items() if isinstance(part, kinds)}
    return {name: each for name, each in others.items() if not any(each is part for part in found.values())} | found
