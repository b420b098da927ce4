"""The micro-batches of one update: their weights, their random streams, their buffers and their metrics."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.errors import ToolkitError
from toolkit.runtime.checks.side_effects import SideEffects
from toolkit.runtime.checks.whole_batch import BufferChanges
from toolkit.runtime.context import Context
from toolkit.runtime.data.loader import Batch
from toolkit.runtime.distributed.tree import share_of
from toolkit.runtime.tensors import copy_with_strides, tensors_in, value_digest

LossFunction = Callable[[Any, Any], Any]
WeightFunction = Callable[[Any], Any]
# In place of an index, for a run whose buffers are not kept.
_A_REPEAT = -1


class MicroBatches:
    """A backend calls `loss` for each index in `own`, runs the backward passes, and sums the gradients."""

    def __init__(
        self,
        context: Context,
        key: tuple[object, ...],
        loss_fn: LossFunction,
        batch: Batch | list[Any],
        weight: WeightFunction | None,
        is_watched: bool,
    ) -> None:
        self._context, self._key, self._loss_fn = context, key, loss_fn
        if not isinstance(batch, Batch) and not (isinstance(batch, list) and batch):
            raise ToolkitError(
                "learner.update takes next(loader), or a list of one or more micro-batches that is the same on "
                f"every rank, but got {'an empty list' if batch == [] else type(batch).__name__}."
            )
        self.count = batch.count if isinstance(batch, Batch) else len(batch)
        self.own = share_of(self.count, context.world.rank, context.world.size)
        self._inputs: Any = batch.own if isinstance(batch, Batch) else batch
        if is_watched and isinstance(batch, list) and context.world.size > 1 and context.is_exact:
            _refuse_unequal_lists(context, batch)
        self._shares = _shares(self._weights(batch, weight))
        self._initial_buffers = context.buffers.copy()
        self._kept_buffers = self._initial_buffers
        self._last_run: int | None = None
        self._has_gradient = False
        self._metrics: dict[int, dict[str, Any]] = {}
        self._buffer_changes = BufferChanges(context, self._initial_buffers) if is_watched else None
        weighted = [index for index in self.own if self._shares[index] and is_watched]
        # Those that may run again.
        self._spares = {index: self._inputs[index] for index in weighted[:1] + weighted[-1:]}

    def keep_copies(self) -> None:
        """For a repeat, since a loss function may edit its inputs."""
        try:
            self._spares = {index: _copied(each) for index, each in self._spares.items()}
        except (TypeError, RuntimeError):  # they hold something that cannot be copied
            self._spares = {}

    def loss(self, index: int, model: nn.Module, scale: float) -> Tensor | None:
        """Micro-batch `index`'s part of the batch's loss; None if it has no weight, as its mean would be 0/0."""
        return self._run(index, self._shares[index] * scale, model) if self._shares[index] else None

    def in_lockstep(self, scale: float, even: bool) -> list[Callable[[nn.Module], Tensor]]:
        """This rank's losses, for a backend whose backward pass is collective.

        Every rank gets at least one and, if `even`, as many as the others: it fills up with repeats of no weight.
        """
        world = self._context.world
        weighted = [
            [i for i in share_of(self.count, rank, world.size) if self._shares[i]] for rank in range(world.size)
        ]
        if not any(weighted):
            return []
        own, lent = weighted[world.rank], min(indices[0] for indices in weighted if indices)
        if not all(weighted) and isinstance(self._inputs, dict):
            offers = world.gather("a micro-batch for idle ranks", [self._inputs[lent]] if lent in own else [])
            self._inputs = {lent: next(offer[0] for offer in offers if offer), **self._inputs}
        fillers = (max(map(len, weighted)) if even else 1) - len(own)
        work = [(index, self._shares[index] * scale) for index in own] + [((own or [lent])[0], 0.0)] * fillers
        return [partial(self._run, index, factor) for index, factor in work]

    def check(self, model: nn.Module, side_effects: SideEffects, always: bool) -> None:
        """After the backward passes: a micro-batch must give the same loss again, and on any rank."""
        world, is_shared = self._context.world, self.count > 1
        compares_ranks = always and is_shared and world.size > 1
        lent = world.from_rank_zero(list(self._spares.items())[:1]) if compares_ranks else None
        losses = {index: self._metrics[index]["loss"] for index in self._spares}
        side_effects.check(lambda index: self._again(model, index, self._spares[index]), losses, is_shared, always)
        if lent:
            side_effects.compare_ranks(lambda: self._again(model, *lent[0]))

    def finish(self) -> dict[str, float]:
        """Keep micro-batch 0's buffers, and return each metric's weighted mean, the same on every rank."""
        world, buffers = self._context.world, self._context.buffers
        mine = {index: {name: float(value) for name, value in row.items()} for index, row in self._metrics.items()}
        terms: dict[str, list[tuple[float, float]]] = {"loss": []}
        by_rank, has_gradients = zip(*world.gather("an update's metrics", (mine, self._has_gradient)), strict=True)
        if any(by_rank) and not any(has_gradients):
            raise ToolkitError(
                "The loss has no gradient, so nothing would train. Look for detach, item or no_grad in it."
            )
        for rows in by_rank:
            for index, row in rows.items():
                for name, value in row.items():
                    terms.setdefault(name, []).append((self._shares[index], value))
        if self._buffer_changes:
            self._buffer_changes.check()
        if buffers:
            self._put_buffers_back()
            buffers.set_from_rank_zero(self._kept_buffers, world)
        return {name: _weighted_mean(pairs) for name, pairs in terms.items()}

    def _run(self, index: int, factor: float, model: nn.Module) -> Tensor:
        metrics = self._forward(model, index, self._inputs[index])
        self._last_run = index
        if self._buffer_changes and factor:
            self._buffer_changes.note(int(_sample_count(self._inputs[index])) or 1)
        if factor:
            self._metrics[index] = {
                name: value.detach() if isinstance(value, Tensor) else value for name, value in metrics.items()
            }
        loss: Tensor = metrics["loss"]
        self._has_gradient |= loss.requires_grad
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor

    def _forward(self, model: nn.Module, index: int, inputs: Any) -> dict[str, Any]:
        self._put_buffers_back()
        self._context.streams.seed(*self._key, index)
        with self._context.precision.computing():
            return _as_metrics(self._loss_fn(model, self._context.precision.place_inputs(inputs)))

    def _again(self, model: nn.Module, index: int, inputs: Any) -> Tensor:
        loss: Tensor = self._forward(model, index, inputs)["loss"]
        self._last_run = _A_REPEAT
        return loss.detach()

    def _put_buffers_back(self) -> None:
        if self._last_run == 0:
            self._kept_buffers = self._context.buffers.copy()
        if self._last_run is not None:
            self._context.buffers.set(self._initial_buffers)

    def _weights(self, batch: Batch | list[Any], weight: WeightFunction | None) -> list[float]:
        if weight is None:
            return [1.0] * self.count if isinstance(batch, Batch) else [_sample_count(each) for each in batch]
        mine = []
        for index in self.own:
            self._context.streams.seed(*self._key, index, "weight")
            mine.append(float(weight(self._context.precision.place_inputs(self._inputs[index]))))
        return [each for weights in self._context.world.gather("an update's weights", mine) for each in weights]


def _refuse_unequal_lists(context: Context, batch: list[Any]) -> None:
    mine = value_digest([len(batch), batch[0], batch[-1]])
    if any(each != mine for each in context.world.gather("an update's list of micro-batches", mine)):
        raise ToolkitError(
            "The ranks gave learner.update different lists of micro-batches, so the result would depend on their "
            f"number. Give every rank the whole list, and the run shares it out.{context.own_code.here()}"
        )


def _copied(micro_batch: Any) -> Any:
    # Left to itself, deepcopy would copy all of the data set that a tensor is a view of.
    return copy.deepcopy(micro_batch, {id(each): copy_with_strides(each) for each in tensors_in(micro_batch)})


def _sample_count(micro_batch: Any) -> float:
    lengths = [len(tensor) for tensor in tensors_in(micro_batch) if tensor.dim()]
    return lengths[0] if lengths else len(micro_batch) if isinstance(micro_batch, list) else 1


def _shares(weights: list[float]) -> list[float]:
    for index, weight in enumerate(weights):
        if not 0 <= weight < math.inf:
            raise ToolkitError(
                f"Micro-batch {index} has the weight {weight}, but a weight must be finite and from 0 up."
            )
    total = math.fsum(weights)
    return [weight and weight / total for weight in weights]


def _weighted_mean(pairs: list[tuple[float, float]]) -> float:
    """Summed in micro-batch order. A batch in which nothing has weight has a loss of 0."""
    return sum(share * value for share, value in pairs) / sum(share for share, _ in pairs) if pairs else 0.0


def _as_metrics(result: Any) -> dict[str, Any]:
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
