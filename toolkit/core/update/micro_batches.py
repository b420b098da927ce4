"""The micro-batches of one update: their inputs, their random streams, their buffers and their metrics."""

import contextlib
import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from toolkit.checks.side_effects import Items, SideEffects
from toolkit.checks.whole_batch import BufferChanges, Changes
from toolkit.core.context import Context
from toolkit.core.data.loader import Batch
from toolkit.core.data.uploads import Uploads
from toolkit.core.tensors import copy_with_strides, tensors_in, widened
from toolkit.core.update.buffers import layouts_digest
from toolkit.core.update.metrics import Metrics, Rows, as_metrics, weighted_means
from toolkit.core.update.shared_metrics import SharedMetrics
from toolkit.core.update.shares import own_inputs, sample_count
from toolkit.core.variables.digest import digest
from toolkit.errors import ToolkitError
from toolkit.parallel.stats import DeviceStats, Stats

LossFunction = Callable[[Any, Any], Any]


class _Facts(NamedTuple):
    metrics: Rows
    has_gradient: bool
    buffer_layouts: int
    buffer_changes: list[Changes]
    asks_for_a_check: bool


class MicroBatches:
    """A backend calls `loss` for each index in `own`, runs the backward passes, and sums the gradients."""

    def __init__(
        self,
        context: Context,
        key: tuple[object, ...],
        loss_fn: LossFunction,
        batch: Batch | list[Any],
        shares: list[float],
        side_effects: SideEffects,
        shared_metrics: SharedMetrics,
    ) -> None:
        self._side_effects, self._shared_metrics = side_effects, shared_metrics
        self._context, self._key, self._loss_fn, self._shares = context, key, loss_fn, shares
        self.count, self.own = len(shares), context.world.share(len(shares))
        self._inputs = dict(own_inputs(context, batch) if isinstance(batch, Batch) else enumerate(batch))
        self._has_all_inputs = isinstance(batch, list)
        weighted = [index for index in self.own if shares[index]]
        self._uploads = Uploads(self._inputs.__getitem__, context.world.device)
        self._following = dict(itertools.pairwise(weighted))
        self._initial_buffers = self._kept_buffers = context.buffers.copy()
        self._buffers_have_moved = self._has_gradient = False
        self._last_run: int | None = None
        self._metrics = Metrics(context.world)
        self._buffer_changes = BufferChanges(context, self._initial_buffers) if side_effects.is_watched else None
        # A loss may edit its inputs, and a repeat must find them as they were.
        is_copied = context.is_exact and (side_effects.is_due or (side_effects.edits_items and side_effects.is_watched))
        self._copies: dict[int, Any] = {}
        with contextlib.suppress(TypeError, RuntimeError):  # they hold something that cannot be copied
            self._copies = {
                index: copy_of(self._inputs[index]) for index in {*weighted[:1], *weighted[-1:]} if is_copied
            }

    def loss(self, index: int, model: nn.Module, scale: float) -> Tensor | None:
        """Micro-batch `index`'s part of the batch's loss; None if it has no weight, as its mean would be 0/0."""
        return self._run(index, self._shares[index] * scale, model) if self._shares[index] else None

    def in_lockstep(self, scale: float, even: bool) -> list[Callable[[nn.Module], Tensor]]:
        """This rank's losses, for a backend whose backward pass is collective.

        Every rank gets at least one and, if `even`, as many as the others: it fills up with repeats of no weight.
        """
        world = self._context.world
        weighted = [[i for i in world.share(self.count, rank) if self._shares[i]] for rank in range(world.size)]
        if not any(weighted):
            return []
        own, lent = weighted[world.rank], min(indices[0] for indices in weighted if indices)
        if not all(weighted) and not self._has_all_inputs:
            offers = world.gather("a micro-batch for idle ranks", [self._inputs[lent]] if lent in own else [])
            self._inputs.setdefault(lent, next(offer[0] for offer in offers if offer))
        fillers = (max(map(len, weighted)) if even else 1) - len(own)
        work = [(index, self._shares[index] * scale) for index in own] + [((own or [lent])[0], 0.0)] * fillers
        return [partial(self._run, index, factor) for index, factor in work]

    def report(self) -> DeviceStats:
        """After the backward passes: what the other ranks need for `finish`."""
        self._keep_first_buffers()
        layouts = layouts_digest(self._kept_buffers) if self._context.world.size > 1 else 0
        changes = self._buffer_changes.seen if self._buffer_changes else []
        facts = _Facts(self._metrics.rows, self._has_gradient, layouts, changes, self._side_effects.end())
        return DeviceStats(facts, self._metrics.numbers())

    def check(self, model: nn.Module, readings: list[Stats]) -> None:
        """After the backward passes: a micro-batch must give the same loss again, and on any rank."""
        if not any(each.facts.asks_for_a_check for each in readings):
            return
        side_effects, own, results = self._side_effects, self._context.own_code, self._metrics.read()
        if side_effects.is_due and results:
            pairs = [(digest(each, own), digest(self._inputs[index], own)) for index, each in self._copies.items()]
            side_effects.edits_items |= not pairs or any(old != new for old, new in pairs)
        inputs = self._copies if side_effects.edits_items else {index: self._inputs[index] for index in results}

        def again(index: int, micro_batch: Any) -> Any:
            metrics = Metrics(self._context.world)
            metrics.add(index, self._again(model, index, copy_of(micro_batch)))
            return _comparable(metrics.read()[index])

        def lend(rank: int) -> Callable[[], Any] | None:
            lent = self._context.world.from_rank(rank, sorted(inputs.items(), key=lambda pair: pair[0])[:1])
            return partial(again, *lent[0]) if lent else None

        repeatable = {index: _comparable(results[index]) for index in inputs}
        side_effects.check(Items(self.count, repeatable, lambda index: again(index, inputs[index]), lend))

    def finish(self, readings: list[Stats]) -> dict[str, float]:
        """Given every rank's report: keep micro-batch 0's buffers, and return each metric's weighted mean."""
        by_rank: list[_Facts] = [each.facts for each in readings]
        if any(each.metrics for each in by_rank) and not any(each.has_gradient for each in by_rank):
            raise ToolkitError(
                "The loss has no gradient, so nothing would train. Look for detach, item or no_grad in it."
            )
        if self._buffer_changes:
            self._buffer_changes.check([changes for each in by_rank for changes in each.buffer_changes])
        if buffers := self._context.buffers:
            layouts = [each.buffer_layouts for each in by_rank]
            buffers.set(buffers.of_rank_zero(self._kept_buffers, layouts, self._context.world))
        return weighted_means(((each.facts.metrics, each.numbers) for each in readings), self._shares)

    def _run(self, index: int, factor: float, model: nn.Module) -> Tensor:
        metrics = self._forward(model, index, self._uploads.take(index))
        if (following := self._following.pop(index, None)) is not None:
            self._uploads.announce(following)
        self._last_run = index
        loss: Tensor = metrics["loss"]
        if factor:
            self._metrics.add(index, metrics)
            if self._buffer_changes:
                self._buffer_changes.note(int(sample_count(self._inputs[index])) or 1)
        self._has_gradient |= loss.requires_grad
        return widened(loss) * factor

    def _forward(self, model: nn.Module, index: int, inputs: Any) -> dict[str, Any]:
        return as_metrics(self._call(model, index, inputs))

    def _call(self, model: nn.Module, index: int, inputs: Any) -> Any:
        self._start_afresh()
        self._context.streams.seed(*self._key, index)
        self._shared_metrics.begin_item(index)
        with self._context.precision.computing():
            return self._loss_fn(model, self._context.precision.place_inputs(inputs))

    def _start_afresh(self) -> None:
        self._keep_first_buffers()
        if self._buffers_have_moved:
            self._context.buffers.set(self._initial_buffers)
        self._buffers_have_moved = bool(self._initial_buffers)

    def _again(self, model: nn.Module, index: int, inputs: Any) -> dict[str, Any]:
        return self._forward(model, index, inputs)

    def _keep_first_buffers(self) -> None:
        """Once its backward pass is over, which under gradient checkpointing moves them too."""
        if self._last_run == 0:
            self._kept_buffers = self._context.buffers.copy()
        self._last_run = None


def _comparable(metrics: dict[str, float]) -> dict[str, Any]:
    """The loss is no plain float, since it is never a timing."""
    return metrics | {"loss": metrics["loss"].hex()}


def copy_of(micro_batch: Any) -> Any:
    # Left to itself, deepcopy would copy all of the data set that a tensor is a view of.
    return copy.deepcopy(micro_batch, {id(each): copy_with_strides(each) for each in tensors_in(micro_batch)})
