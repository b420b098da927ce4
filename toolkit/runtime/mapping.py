"""Run a function over items, spread over the ranks, with results that do not depend on the spread."""

from collections.abc import Callable
from typing import Any

import torch

from toolkit.config.validate import NULL, whole
from toolkit.runtime.context import Context
from toolkit.runtime.indexed import fetch, size_of
from toolkit.runtime.loader import Batch, Collate
from toolkit.runtime.tree import share_of


def map_items(
    context: Context,
    key: tuple[object, ...],
    function: Callable[[Any], Any],
    items: Any,
    batch_size: int | None,
    collate: Collate | None,
) -> list[Any]:
    world, precision = context.world, context.precision
    count, item_at = _numbered(items, batch_size, collate)
    results = []
    context.line_up(f"run.map over {count} items")
    with context.apart("run.map"), torch.no_grad():
        initial_buffers = context.buffers.copy()
        for index in share_of(count, world.rank, world.size):
            context.streams.seed(*key, index)
            item = precision.place_inputs(item_at(index))
            with precision.computing():
                # Encoded on one rank too, so that a result's memory layout is the same wherever it was made.
                results.append(world.encode(function(item)))
            context.buffers.set(initial_buffers)
            context.events.alive()
    return [world.decode(result) for share in world.gather("the end of run.map", results) for result in share]


def _numbered(items: Any, batch_size: int | None, collate: Collate | None) -> tuple[int, Callable[[int], Any]]:
    (whole(1) | NULL).check("batch_size", batch_size)
    if isinstance(items, Batch):
        return items.count, items.own.__getitem__
    size = size_of(items, "run.map")
    if batch_size is None:
        return size, items.__getitem__
    chunks = [range(start, min(start + batch_size, size)) for start in range(0, size, batch_size)]
    return len(chunks), lambda index: fetch(items, list(chunks[index]), collate)
