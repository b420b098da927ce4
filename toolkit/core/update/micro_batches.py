"""The micro-batches of one update: their weights, their random streams, their buffers and their metrics."""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toolkit.core.context import Context
from toolkit.core.data.loader import Batch
from toolkit.core.tensors import copy_with_strides, tensors_in, widened
from toolkit.core.update.buffers import layouts_digest
from toolkit.core.work import UPDATE, Work
from toolkit.errors import ToolkitError
from toolkit.parallel.objects import Serialized, gather_objects
from toolkit.parallel.stats import DeviceStats, Stats, stacked
from toolkit.parallel.world import World

LossFunction = Callable[[Any, Any], Any]
WeightFunction = Callable[[Any], Any]
# For each micro-batch its metrics, with None for one that is among the numbers on the device.
Rows = dict[int, dict[str, float | None]]
# Among a micro-batch's metrics, the key of what the loss function returned beside them.
_OUTPUT: Any = ...


class _Facts(NamedTuple):
    metrics: Rows
    has_gradient: bool
    has_outputs: bool
    buffer_layouts: int
    of_plugins: dict[int, Any]


class MicroBatches(Work):
    """A backend calls `loss` for each index in `own`, runs the backward passes, and sums the gradients."""

    def __init__(
        self, context: Context, name: str, update: int, model: nn.Module, functions: dict[str, Any], batch: Any
    ) -> None:
        if not isinstance(batch, Batch) and not (isinstance(batch, list) and batch):
            raise ToolkitError(
                "learner.update takes next(loader), or a list of one or more micro-batches that is the same on "
                f"every rank, but got {'an empty list' if batch == [] else type(batch).__name__}."
            )
        super().__init__(context, UPDATE, name, functions, batch.count if isinstance(batch, Batch) else len(batch))
        self.batch, self._key, self._model, self._loss_fn = batch, ("update", name, update), model, functions["self"]
        self._inputs = dict(batch.own if isinstance(batch, Batch) else enumerate(batch))
        self._uploads: dict[int, Callable[[], Any]] = {}
        self._buffers_have_moved = self._has_gradient = False
        self._last_run: int | None = None
        self._losses = Metrics(context.world)

    def agree_on_weights(self, weight: WeightFunction | None) -> None:
        """What fraction of the batch each micro-batch is. All ranks must know that before the first backward pass."""
        context, inputs = self._context, {index: self._inputs[index] for index in self.own}
        by_rank = self.line_up({} if weight is None else _weigh(context, self._key, inputs, weight))
        if weight is not None:
            weights = [each for _, each in sorted(pair for own in by_rank for pair in own.items())]
        elif isinstance(self.batch, Batch):
            weights = list(map(float, self.batch.sample_counts or [1] * self.count))
        else:
            weights = list(map(sample_count, self.batch))
        self._fractions = self._fractions_of(weights)
        self._following = dict(itertools.pairwise(self.to_run))
        self._initial_buffers = self._kept_buffers = context.buffers.copy()

    @contextmanager
    def backward_passes(self, scale: float) -> Iterator[None]:
        with self.running():
            yield

    def loss(self, index: int, model: nn.Module, scale: float) -> Tensor | None:
        """Micro-batch `index`'s part of the batch's loss; None if it has no weight, as its mean would be 0/0."""
        return self._run(index, self._fractions[index] * scale, model) if self._fractions[index] else None

    def in_lockstep(self, scale: float, even: bool) -> list[Callable[[nn.Module], Tensor]]:
        """This rank's losses, for a backend whose backward pass is collective.

        Every rank gets at least one and, if `even`, as many as the others: it fills up with repeats of no weight.
        """
        world = self._context.world
        weighted = [[i for i in world.share(self.count, rank) if self._fractions[i]] for rank in range(world.size)]
        if not any(weighted):
            return []
        own, lent = weighted[world.rank], min(indices[0] for indices in weighted if indices)
        if not all(weighted) and isinstance(self.batch, Batch):
            offers = world.gather("a micro-batch for idle ranks", [self._inputs[lent]] if lent in own else [])
            self._inputs.setdefault(lent, next(offer[0] for offer in offers if offer))
        fillers = (max(map(len, weighted)) if even else 1) - len(own)
        work = [(index, self._fractions[index] * scale) for index in own] + [((own or [lent])[0], 0.0)] * fillers
        return [partial(self._run, index, factor) for index, factor in work]

    def report(self) -> DeviceStats:
        """After the backward passes: what the other ranks need for `finish`."""
        self._keep_first_buffers()
        layouts = layouts_digest(self._kept_buffers) if self._context.world.size > 1 else 0
        self._hooks.resume([])
        facts = _Facts(self._losses.rows, self._has_gradient, bool(self._losses.outputs), layouts, self._hooks.values)
        return DeviceStats(facts, self._losses.numbers())

    def resume_plugins(self, readings: list[Stats]) -> None:
        """Give the plug-ins every rank's report, while micro-batches can still be run again."""
        self._hooks.resume([each.facts.of_plugins for each in readings])

    def finish(self, readings: list[Stats]) -> dict[str, float]:
        """Given every rank's report: keep micro-batch 0's buffers, and return each metric's weighted mean."""
        by_rank: list[_Facts] = [each.facts for each in readings]
        if any(each.metrics for each in by_rank) and not any(each.has_gradient for each in by_rank):
            raise ToolkitError(
                "The loss has no gradient, so nothing would train. Look for detach, item or no_grad in it."
            )
        if buffers := self._context.buffers:
            layouts = [each.buffer_layouts for each in by_rank]
            buffers.set(buffers.of_rank_zero(self._kept_buffers, layouts, self._context.world))
        add = _sum_in_order if self._context.keys.is_portable else sum
        return weighted_means(((each.facts.metrics, each.numbers) for each in readings), self._fractions, add)

    def outputs(self, readings: list[Stats]) -> list[Any]:
        """Those of all ranks, in the micro-batches' order. Only a loss that has any pays for the exchange."""
        if not any(each.facts.has_outputs for each in readings):
            return []
        everyones = gather_objects(self._context.world, "the outputs of an update", self._losses.outputs)
        return [everyones[index].load() for index in sorted(everyones)]

    @property
    def to_run(self) -> list[int]:
        return [index for index in self.own if self._fractions[index]]

    def item(self, index: int) -> Any:
        return self._inputs[index]

    def results(self, indices: list[int]) -> list[Any]:
        return list(map(self._losses.read().__getitem__, indices))

    def run_again(self, index: int, item: Any) -> Any:
        metrics = Metrics(self._context.world)
        metrics.add(index, self._again(self._model, index, copy_of(item)))
        return metrics.read()[index]

    def _fractions_of(self, weights: list[float]) -> list[float]:
        """They sum to one, or are all zero."""
        for index, weight in enumerate(weights):
            if not 0 <= weight < math.inf:
                raise ToolkitError(
                    f"Micro-batch {index} has the weight {weight}, but a weight must be finite and from 0 up."
                )
        total = math.fsum(weights)
        return [weight and weight / total for weight in weights]

    def _run(self, index: int, factor: float, model: nn.Module) -> Tensor:
        for see in self.before_item if factor else ():
            see(index, self._inputs[index])
        upload = self._context.precision.start_upload
        metrics = self._forward(model, index, (self._uploads.pop(index, None) or upload(self._inputs[index]))())
        if (following := self._following.pop(index, None)) is not None:
            self._uploads[following] = upload(self._inputs[following])
        self._last_run = index
        loss: Tensor = metrics["loss"]
        if factor:
            self._losses.add(index, metrics)
            for see in self.after_item:
                see(index, self._inputs[index])
        self._has_gradient |= loss.requires_grad
        return widened(loss) * factor

    def _forward(self, model: nn.Module, index: int, inputs: Any) -> dict[str, Any]:
        result = self._call(model, index, inputs)
        is_pair = type(result) is tuple and len(result) == 2
        return as_metrics(result[0]) | {_OUTPUT: result[1]} if is_pair else as_metrics(result)

    def _call(self, model: nn.Module, index: int, inputs: Any) -> Any:
        self._start_afresh()
        self._begin_item(self._key, index)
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


def copy_of(micro_batch: Any) -> Any:
    # Left to itself, deepcopy would copy all of the data set that a tensor is a view of.
    return copy.deepcopy(micro_batch, {id(each): copy_with_strides(each) for each in tensors_in(micro_batch)})


class Metrics:
    """What the loss returned for this rank's micro-batches. It stays on the device until all can be read at once."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.rows: Rows = {}
        self.outputs: dict[int, Serialized] = {}
        self._numbers: list[Tensor] = []

    def add(self, index: int, metrics: dict[str, Any]) -> None:
        """They are copied, since a compiled model may write its next results to the same memory."""
        if _OUTPUT in metrics:
            self.outputs[index] = Serialized.of(metrics.pop(_OUTPUT), self._world.device)
        row = self.rows[index] = {
            name: None if self._world.holds(each) else _float(each) for name, each in metrics.items()
        }
        if on_device := [metrics[name] for name, value in row.items() if value is None]:
            self._numbers.append(stacked(on_device))

    def read(self) -> dict[int, dict[str, Any]]:
        """For a comparison; it waits for the device. The loss is no plain float, since it is never a timing."""
        numbers = iter(self.numbers().tolist())
        rows = {
            index: {name: next(numbers) if each is None else each for name, each in row.items()}
            for index, row in self.rows.items()
        }
        for index, output in self.outputs.items():
            rows[index]["the output"] = output.load()
        return {index: row | {"loss": row["loss"].hex()} for index, row in rows.items()}

    def numbers(self) -> Tensor:
        return (torch.cat(self._numbers) if self._numbers else torch.empty(0, device=self._world.device)).double()


def _sum_in_order(terms: Iterable[float]) -> float:
    """Python's own `sum` rounds otherwise from 3.12 on."""
    return reduce(operator.add, terms)


def weighted_means(
    by_rank: Iterable[tuple[Rows, list[float]]], shares: list[float], add: Callable[[Iterable[float]], float] = sum
) -> dict[str, float]:
    """Summed in micro-batch order. A batch in which nothing has weight has a loss of 0."""
    everyones = {}
    for rows, numbers in by_rank:
        read = iter(numbers)
        for index, row in rows.items():
            everyones[index] = {name: next(read) if value is None else value for name, value in row.items()}
    terms: dict[str, list[tuple[float, float]]] = {"loss": []}
    for index in sorted(everyones):
        for name, value in everyones[index].items():
            terms.setdefault(name, []).append((shares[index], value))
    return {
        name: add(share * value for share, value in pairs) / add(share for share, _ in pairs) if pairs else 0.0
        for name, pairs in terms.items()
    }


def as_metrics(result: Any) -> dict[str, Any]:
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


def _float(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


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
