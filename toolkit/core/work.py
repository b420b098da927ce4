"""What an update and `run.map` have in common: a function, run on items that the ranks share out."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from toolkit.core.context import Context
from toolkit.core.plugins import is_repeated, is_watched
from toolkit.core.update.shared_metrics import MetricFinder, SharedMetrics
from toolkit.core.variables.snapshot import Snapshot

T = TypeVar("T")
UPDATE, MAP = "learner.update", "run.map"
_METRICS = MetricFinder()


class _Arrival(NamedTuple):
    """What a rank says as the ranks line up."""

    message: Any
    of_plugins: dict[int, Any]
    metric_names: frozenset[str]
    unseeded_generators: Any
    buffer_layouts: int


class Work(ABC):
    """What a plug-in may read of it, besides its methods:

    - `call` is `UPDATE` or `MAP`, `site` the learner's name or the map's line, and `calls` counts that site's calls.
    - `count` is the number of items, and `own` has the indices of this rank's.
    - `function` is the loss or the mapped function. `functions` also has `combine`, by the names that messages use.
    """

    def __init__(self, context: Context, call: str, site: str, functions: dict[str, Any], count: int) -> None:
        context.require_all_ranks(call)
        context.calls[site] += 1
        self._context, self.call, self.site, self.functions, self.count = context, call, site, functions, count
        self.function = functions["self"]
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
        self._arrivals = arrivals = list(map(_Arrival._make, world.gather(purpose, own)))
        if any(made := [each.unseeded_generators for each in arrivals]):
            context.unseeded.follow_rank_zero(made)
        if any(layouts := [each.buffer_layouts for each in arrivals]):
            # Sent on spec, as DDP does, since comparing them would be a wait for the device.
            rank_zeros = buffers.of_rank_zero(buffers.current(), layouts, world)
            if world.rank:
                buffers.set(rank_zeros)
        if self.is_watched:
            buffers.adopt(self.reach, world)
        return [each.message for each in arrivals]

    def running(self, runs_items_twice: bool = False) -> AbstractContextManager[None]:
        """The stretch in which the items run."""
        self._hooks.resume([each.of_plugins for each in self._arrivals])
        if not any(names := [each.metric_names for each in self._arrivals]):
            return nullcontext()
        self._metrics = self._metrics or SharedMetrics(self._context, {})
        return self._metrics.counting(names, runs_items_twice)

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
    def to_run(self) -> list[int]:
        """`own`, without micro-batches of no weight. It is known only once the ranks have lined up."""
        return list(self.own)

    def _begin_item(self, key: tuple[object, ...], index: int) -> None:
        self._context.streams.seed(*key, index)
        if self._metrics:
            self._metrics.begin_item(index)
