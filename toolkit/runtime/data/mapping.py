"""Run a function over items, spread over the ranks, with results that do not depend on the spread."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from toolkit.config.validate import NULL, whole
from toolkit.runtime.checks.schedule import is_repeated, is_watched
from toolkit.runtime.checks.side_effects import MAP, SideEffects
from toolkit.runtime.context import Context
from toolkit.runtime.data.indexed import fetch, size_of
from toolkit.runtime.data.loader import Batch, Collate
from toolkit.runtime.data.uploads import start_upload
from toolkit.runtime.distributed.parcels import Parcel, gather_parcels
from toolkit.runtime.tensors import value_digest


def map_items(
    context: Context,
    key: tuple[object, ...],
    function: Callable[[Any], Any],
    items: Any,
    batch_size: int | None,
    collate: Collate | None,
    calls: int,
) -> list[Any]:
    """`calls` counts how often this process has come to this line of the experiment."""
    world, precision = context.world, context.precision
    count, item_at = _numbered(items, batch_size, collate)
    own = world.share(count)
    context.line_up(f"run.map over {count} items", None)
    side_effects = SideEffects(context, MAP, function) if is_watched(calls) or context.is_last_step else None
    # This rank's first and last item, unless the function edits them: a repeat would not find them as they were.
    repeatable = {*own[:1], *own[-1:]} if side_effects else set()
    # Outside the loop the function may well write each prediction to a file, so it is not repeated on spec.
    always = is_repeated(calls) and context.step is not None
    with context.apart("run.map"), torch.no_grad():
        initial_buffers = context.buffers.copy()

        def result_of(index: int, item_at: Callable[[int], Any] = item_at) -> Parcel:
            context.streams.seed(*key, index)
            item = precision.place_inputs(start_upload(item_at(index), world.device)())
            before = _state_of(item) if index in repeatable else None
            with precision.computing():
                result = Parcel.of(function(item), world.device)
            if before and before != _state_of(item):
                repeatable.remove(index)
            context.buffers.set(initial_buffers)
            context.events.alive()
            return result

        with context.caches.filled_in(items) if calls == 1 else nullcontext():
            results = {index: result_of(index) for index in own}
        if side_effects and context.is_exact:
            ends = {index: results[index].open() for index in repeatable}
            side_effects.check(lambda index: result_of(index).open(), ends, count > 1, always)
            if always and count > 1 and world.size > 1:
                # Only rank 0 has a batch's first micro-batch. Any other item, each rank can fetch.
                first = [item_at(0) if isinstance(items, Batch) else None] if 0 in repeatable else []
                if lent := world.from_rank_zero(first):
                    first_at = lent.__getitem__ if isinstance(items, Batch) else item_at
                    side_effects.compare_ranks(lambda: result_of(0, first_at).open())
    everyones = gather_parcels(world, "the end of run.map", results)
    return [everyones[index].open() for index in range(count)]


def _state_of(item: Any) -> list[object]:
    return [value_digest(item), value_digest(getattr(item, "__dict__", None))]


def _numbered(items: Any, batch_size: int | None, collate: Collate | None) -> tuple[int, Callable[[int], Any]]:
    (whole(1) | NULL).check("batch_size", batch_size)
    if isinstance(items, Batch):
        return items.count, items.own.__getitem__
    size = size_of(items, "run.map")
    if batch_size is None:
        return size, items.__getitem__
    chunks = [range(start, min(start + batch_size, size)) for start in range(0, size, batch_size)]
    return len(chunks), lambda index: fetch(items, list(chunks[index]), collate)
