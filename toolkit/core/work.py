"""What an update and `run.map` have in common: a function, run on items that the ranks share out."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

from toolkit.core.context import Context
from toolkit.core.plugins import is_repeated, is_watched
from toolkit.core.update.shared_metrics import MetricFinder, SharedMetrics
from toolkit.core.variables.snapshot import Snapshot

T = TypeVar("T")
UPDATE, MAP = "learner.update", "run.map"
_METRICS = MetricFinder()


class Work(ABC):
    """`site` is the learner's name or the map's line. `functions` has the function as "self", and any partner."""

    def __init__(self, context: Context, call: str, site: str, functions: dict[str, Any], count: int) -> None:
        context.require_all_ranks(call)
        context.calls[site] += 1
        self._context, self.call, self.site, self.functions, self.count = context, call, site, functions, count
        self.own = context.world.share(count)
        self.calls = context.calls[site]
        self.is_watched, self.is_repeated = is_watched(self.calls) or context.is_last_step, is_repeated(self.calls)
        # A plug-in's functions, which get the index and the item before and after each first run.
        self.before_item: list[Callable[[int, Any], None]] = []
        self.after_item: list[Callable[[int, Any], None]] = []
        self._metrics: SharedMetrics | None = None
        if "torchmetrics" in sys.modules and (
            found := _METRICS.reached_by(context, site, functions, self.is_watched or call == MAP)
        ):
            self._metrics = SharedMetrics(context, found)

    @cached_property
    def reach(self) -> Snapshot:
        """A glance at the models and at all that the functions can reach."""
        context = self._context
        return Snapshot(context.own_code, context.modules | self.functions, context.model_tensors(), glance=True)

    def line_up(self, message: T) -> list[T]:
        """Start all ranks from rank 0's buffers and generators, since it may have run a model alone.

        Returns every rank's `message`. This is one small collective, and the host does not wait for the device.
        """
        context, world, buffers = self._context, self._context.world, self._context.buffers
        self._hooks = context.plugins.start("working", self.is_watched, self)
        buffers.refresh()
        names = self._metrics.names if self._metrics else frozenset()
        unseeded = context.streams.place.take_not_compared()
        own = message, self._hooks.values, names, unseeded, buffers.layouts() if world.size > 1 else 0
        purpose = f"{self.call} over {self.count} items" if self.call == MAP else self.call
        messages, values, self._metric_names, made, layouts = zip(*world.gather(purpose, own), strict=True)
        if any(made):
            context.unseeded.follow_rank_zero(list(made))
        if any(layouts):  # sent on spec, as DDP does, since comparing them would be such a wait
            rank_zeros = buffers.of_rank_zero(buffers.current(), list(layouts), world)
            if world.rank:
                buffers.set(rank_zeros)
        if self.is_watched:
            buffers.adopt(self.reach, world)
        self._values_by_rank = values
        return list(messages)

    def running(self, runs_items_twice: bool = False) -> AbstractContextManager[None]:
        """The stretch in which the items run."""
        self._hooks.resume(self._values_by_rank)
        if not any(self._metric_names):
            return nullcontext()
        self._metrics = self._metrics or SharedMetrics(self._context, {})
        return self._metrics.counting(self._metric_names, runs_items_twice)

    @abstractmethod
    def item(self, index: int) -> Any:
        """One of this rank's, for `run_again`. None if any rank can fetch it by itself."""

    @abstractmethod
    def results(self, indices: list[int]) -> list[Any]:
        """What the function gave, in a form that can be compared."""

    @abstractmethod
    def run_again(self, index: int, item: Any) -> Any:
        """With the same random numbers and buffers. The result is in the form of `results`."""

    @property
    def done(self) -> list[int]:
        """The indices of the items that this rank runs."""
        return list(self.own)

    def _begin_item(self, key: tuple[object, ...], index: int) -> None:
        self._context.streams.seed(*key, index)
        if self._metrics:
            self._metrics.begin_item(index)
