"""Run a function over items, spread over the ranks, with results that do not depend on the spread."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.config.validate import NULL, whole
from toolkit.core.context import Context
from toolkit.core.data.indexed import fetch, size_of
from toolkit.core.data.loader import Batch, Collate
from toolkit.core.work import MAP, Work
from toolkit.parallel.objects import Serialized, gather_objects


class Mapped(Work):
    """One call of `run.map`."""

    def __init__(
        self,
        context: Context,
        site: str,
        key: tuple[object, ...],
        function: Callable[[Any], Any],
        items: Any,
        batch_size: int | None,
        collate: Collate | None,
    ) -> None:
        context.follow_weights()
        count, self._item_at = _numbered(items, batch_size, collate)
        super().__init__(context, MAP, site, {"self": function}, count)
        self._key, self._function, self._items = key, function, items
        self._results: dict[int, Serialized] = {}

    def run(self) -> list[Any]:
        context, world = self._context, self._context.world
        self.line_up(None)
        with context.apart(MAP), torch.no_grad():
            self._initial_buffers = context.buffers.copy()
            with self.running():
                for index in self.own:
                    self._results[index] = self._run(index)
            self._hooks.resume([])
            self._hooks.resume(world.gather("the last item of run.map", self._hooks.values))
        everyones = gather_objects(world, "the end of run.map", self._results)
        return [everyones[index].load() for index in range(self.count)]

    def item(self, index: int) -> Any:
        return self._item_at(index) if isinstance(self._items, Batch) else None

    def results(self, indices: list[int]) -> list[Any]:
        return [self._results[index].load() for index in indices]

    def run_again(self, index: int, item: Any) -> Any:
        self._begin_item(self._key, index)
        return self._result_of(item if isinstance(self._items, Batch) else self._item_at(index)).load()

    def _run(self, index: int) -> Serialized:
        self._begin_item(self._key, index)
        is_first = self.calls == 1 and index == self.own[0]
        is_plain = isinstance(self._items, Batch | list | tuple | range | Tensor | np.ndarray)
        with self._context.caches.filled_in(self._items) if is_first and not is_plain else nullcontext():
            item = self._item_at(index)
        for see in self.before_item:
            see(index, item)
        result = self._result_of(item)
        for see in self.after_item:
            see(index, item)
        return result

    def _result_of(self, item: Any) -> Serialized:
        context, precision = self._context, self._context.precision
        item = precision.place_inputs(precision.start_upload(item)())
        with precision.computing():
            result = Serialized.of(self._function(item), context.world.device)
        context.buffers.set(self._initial_buffers)
        context.events.alive()
        return result


def _numbered(items: Any, batch_size: int | None, collate: Collate | None) -> tuple[int, Callable[[int], Any]]:
    (whole(1) | NULL).check("batch_size", batch_size)
    if isinstance(items, Batch):
        return items.count, items.own.__getitem__
    size = size_of(items, "run.map")
    if batch_size is None:
        return size, items.__getitem__
    chunks = [range(start, min(start + batch_size, size)) for start in range(0, size, batch_size)]
    return len(chunks), lambda index: fetch(items, list(chunks[index]), collate)
