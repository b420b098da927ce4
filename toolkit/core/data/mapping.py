"""Run a function over items, spread over the ranks, with results that do not depend on the spread."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.checks.side_effects import Items, SideEffects, spread_over
from toolkit.config.validate import NULL, whole
from toolkit.core.context import Context
from toolkit.core.data.indexed import fetch, size_of
from toolkit.core.data.loader import Batch, Collate
from toolkit.core.data.uploads import start_upload
from toolkit.core.update.shared_metrics import SharedMetrics
from toolkit.core.variables.digest import digest
from toolkit.parallel.objects import Serialized, gather_objects


def map_items(
    context: Context,
    key: tuple[object, ...],
    function: Callable[[Any], Any],
    items: Any,
    batch_size: int | None,
    collate: Collate | None,
    side_effects: SideEffects,
) -> list[Any]:
    world, precision = context.world, context.precision
    count, item_at = _numbered(items, batch_size, collate)
    own, shared = world.share(count), SharedMetrics(context, {"self": function})
    metric_names = context.line_up(f"run.map over {count} items", shared.names)
    is_watched = side_effects.count_call()
    with context.apart("run.map"), torch.no_grad():
        if side_effects.is_first and own and not isinstance(items, Batch | list | tuple | range | Tensor | np.ndarray):
            with context.caches.filled_in(items):
                context.streams.seed(*key, own[0])
                item_at(own[0])
        side_effects.begin(function)
        initial_buffers, compared = context.buffers.copy(), {*own[:1], *own[-1:]} if is_watched else set()

        def result_of(index: int, item_at: Callable[[int], Any] = item_at) -> Serialized:
            context.streams.seed(*key, index)
            shared.begin_item(index)
            item = precision.place_inputs(start_upload(item_at(index), world.device)())
            before = digest(item, context.own_code) if index in compared else None
            with precision.computing():
                result = Serialized.of(function(item), world.device)
            if index in compared:  # a repeat would not find an edited item as it was
                side_effects.edits_items |= before != digest(item, context.own_code)
            context.buffers.set(initial_buffers)
            context.events.alive()
            return result

        def lend(rank: int) -> Callable[[], Any] | None:
            # Only that rank has its micro-batch of a batch. Any other item, each rank can fetch.
            offered = [] if side_effects.edits_items else own[:1]
            first = {index: item_at(index) if isinstance(items, Batch) else None for index in offered}
            if not (lent := world.from_rank(rank, first)):
                return None
            return lambda: result_of(min(lent), lent.__getitem__ if isinstance(items, Batch) else item_at).load()

        with shared.counting(metric_names):
            results = {index: result_of(index) for index in own}
        if context.is_exact and any(world.gather("the last item of run.map", side_effects.end())):
            repeatable = [] if side_effects.edits_items else spread_over(list(own))
            firsts = {index: results[index].load() for index in repeatable}
            side_effects.check(Items(count, firsts, lambda index: result_of(index).load(), lend))
    everyones = gather_objects(world, "the end of run.map", results)
    return [everyones[index].load() for index in range(count)]


def _numbered(items: Any, batch_size: int | None, collate: Collate | None) -> tuple[int, Callable[[int], Any]]:
    (whole(1) | NULL).check("batch_size", batch_size)
    if isinstance(items, Batch):
        return items.count, items.own.__getitem__
    size = size_of(items, "run.map")
    if batch_size is None:
        return size, items.__getitem__
    chunks = [range(start, min(start + batch_size, size)) for start in range(0, size, batch_size)]
    return len(chunks), lambda index: fetch(items, list(chunks[index]), collate)
