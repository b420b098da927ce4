"""How much each micro-batch counts in its update. All ranks must know that before the first backward pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from toolkit.core.context import Context
from toolkit.core.data.loader import Batch
from toolkit.core.tensors import tensors_in, value_digest
from toolkit.errors import ToolkitError
from toolkit.parallel.stats import stacked

WeightFunction = Callable[[Any], Any]
UPDATE = "learner.update"


def agree_on_shares(
    context: Context,
    key: tuple[object, ...],
    batch: Batch | list[Any],
    weight: WeightFunction | None,
    is_watched: bool,
    message: Any,
) -> tuple[list[float], Sequence[Any]]:
    """They sum to one, or are all zero. This is the update's one small collective, so it also gathers `message`."""
    context.require_all_ranks(UPDATE)
    if not isinstance(batch, Batch) and not (isinstance(batch, list) and batch):
        raise ToolkitError(
            "learner.update takes next(loader), or a list of one or more micro-batches that is the same on "
            f"every rank, but got {'an empty list' if batch == [] else type(batch).__name__}."
        )
    is_compared = is_watched and context.world.size > 1 and context.is_exact
    digest = value_digest([len(batch), batch[0], batch[-1]]) if is_compared and isinstance(batch, list) else None
    own = {} if weight is None else _weigh(context, key, own_inputs(context, batch), weight)
    digests, by_rank, messages = zip(*context.line_up(UPDATE, (digest, own, message)), strict=True)
    if any(each != digest for each in digests):
        raise ToolkitError(
            "The ranks gave learner.update different lists of micro-batches, so the result would depend on their "
            f"number. Give every rank the whole list, and the run shares it out.{context.own_code.here()}"
        )
    if weight is not None:
        return _shares([each for _, each in sorted(pair for weights in by_rank for pair in weights.items())]), messages
    return _shares(
        [1.0] * batch.count if isinstance(batch, Batch) else [sample_count(each) for each in batch]
    ), messages


def own_inputs(context: Context, batch: Batch | list[Any]) -> dict[int, Any]:
    return batch.own if isinstance(batch, Batch) else {index: batch[index] for index in context.world.share(len(batch))}


def sample_count(micro_batch: Any) -> float:
    lengths = [len(tensor) for tensor in tensors_in(micro_batch) if tensor.dim()]
    return lengths[0] if lengths else len(micro_batch) if isinstance(micro_batch, list) else 1


def _weigh(
    context: Context, key: tuple[object, ...], inputs: dict[int, Any], weight: WeightFunction
) -> dict[int, float]:
    """A count is taken where the inputs are, so that a loader's batch needs no wait for the GPU.

    A weight that needs the GPU's tensors is taken there. So is a fraction, which the host would round differently.
    """

    def weigh(index: int, place: Callable[[Any], Any]) -> Any:
        context.streams.seed(*key, index, "weight")
        return weight(place(inputs[index]))

    def counted(index: int) -> Any:
        try:
            value = weigh(index, context.precision.widen)
            if (isinstance(value, Tensor) and not value.is_cpu) or float(value).is_integer():
                return value
        except RuntimeError:
            pass
        return weigh(index, context.precision.place_inputs)

    with context.apart(UPDATE):
        on_host = context.world.device.type == "cpu"
        values = {
            index: weigh(index, context.precision.place_inputs) if on_host else counted(index) for index in inputs
        }
    unread = {index: each for index, each in values.items() if context.world.holds(each) and each.numel() == 1}
    if unread:
        values |= zip(unread, stacked(list(unread.values())).tolist(), strict=True)
    return {index: float(each) for index, each in values.items()}


def _shares(weights: list[float]) -> list[float]:
    for index, weight in enumerate(weights):
        if not 0 <= weight < math.inf:
            raise ToolkitError(
                f"Micro-batch {index} has the weight {weight}, but a weight must be finite and from 0 up."
            )
    total = math.fsum(weights)
    return [weight and weight / total for weight in weights]
