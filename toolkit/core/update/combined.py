"""A loss over the whole batch, at one micro-batch's activation memory (gradient caching, Gao et al. 2021).

Each micro-batch is encoded twice, with the same random numbers. The first pass gives the loss and its gradient with
respect to the encodings. The second sends that gradient through the model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.tensors import map_tensors, tensors_in, widened
from toolkit.core.update.micro_batches import Metrics, MicroBatches, as_metrics, copy_of, weighted_means
from toolkit.errors import ToolkitError
from toolkit.parallel.objects import Serialized, gather_objects
from toolkit.parallel.stats import Stats
from toolkit.system.pytorch import leaves_of

CombineFunction = Callable[[Any, Any], Any]


class CombinedMicroBatches(MicroBatches):
    """Its loss function is the encoder."""

    @contextmanager
    def backward_passes(self, scale: float) -> Iterator[None]:
        with self.running(runs_items_twice=True):
            self._combine(self._model, self.functions["combine"], scale)
            yield

    def _fractions_of(self, weights: list[float]) -> list[float]:
        return [1.0] * len(weights)

    def _combine(self, model: nn.Module, function: CombineFunction, scale: float) -> None:
        """The first pass, before the backend's."""
        world = self._context.world
        own = {index: Serialized.of(self._first_pass(model, index), world.device) for index in self.own}
        everyones = gather_objects(world, "the encodings of an update", own)
        encodings = [everyones[index].load() for index in range(self.count)]
        self._function, self._joined = function, _join(encodings)
        leaves = self._leaves()
        self._start_afresh()
        metrics = self._whole_loss(model, leaves)
        self._whole_metrics, self._first_loss = Metrics(world), metrics["loss"].detach().clone()
        self._whole_metrics.add(0, metrics)
        wanted = [each for each in tensors_in(leaves) if each.requires_grad]
        self._uses_parameters = bool(leaves_of(metrics["loss"])[0] & set(map(id, model.parameters())))
        has_gradient = metrics["loss"].requires_grad and wanted
        found = torch.autograd.grad(metrics["loss"] * scale, wanted, allow_unused=True) if has_gradient else []
        gradients = dict(zip(map(id, wanted), found, strict=False))
        lengths = zip(*([len(tensor) for tensor in tensors_in(each)] for each in encodings), strict=True)
        # For each tensor of an encoding, its gradient in each micro-batch. The backend scales the loss again.
        self._gradients = [
            None if (whole := gradients.get(id(leaf))) is None else (widened(whole) / scale).split(list(sizes))
            for leaf, sizes in zip(tensors_in(leaves), lengths, strict=True)
        ]

    def finish(self, readings: list[Stats]) -> dict[str, float]:
        super().finish(readings)
        return weighted_means([(self._whole_metrics.rows, self._whole_metrics.numbers().tolist())], [1.0])

    def with_idle_combining(self, loss_of: Callable[[nn.Module], Tensor], model: nn.Module) -> Tensor:
        """The same loss, but it uses the combining function's parameters too, as micro-batch 0 does."""
        loss = loss_of(model)
        whole: Tensor = self._whole_loss(model, self._joined)["loss"]
        return loss + whole * 0.0

    def _first_pass(self, model: nn.Module, index: int) -> Any:
        # With gradients on, since some kernels round differently without them. It may edit its inputs.
        encoding = self._call(model, index, copy_of(self._inputs[index]))
        _check(encoding)
        return map_tensors(Tensor.detach, encoding)

    def _forward(self, model: nn.Module, index: int, inputs: Any) -> dict[str, Any]:
        """A loss whose gradient with respect to the encoding is the cached one."""
        pairs = zip(tensors_in(self._call(model, index, inputs)), self._gradients, strict=True)
        terms = [(each * cached[index].conj()).real.sum() for each, cached in pairs if cached is not None]
        return {"loss": sum(terms, torch.zeros((), device=self._context.world.device))}

    def _run(self, index: int, factor: float, model: nn.Module) -> Tensor:
        """Micro-batch 0 also runs the combining function, for the parameters and buffers that it uses itself."""
        loss = super()._run(index, factor, model)
        if index == 0 and factor and (self._uses_parameters or self._context.buffers):
            whole = self._whole_loss(model, self._leaves())["loss"]
            self._has_gradient |= self._uses_parameters
            return loss + widened(whole) * factor
        return loss

    def _again(self, model: nn.Module, index: int, inputs: Any) -> dict[str, Any]:
        """The combining function runs more often on rank 0, so it too must give the same again."""
        encoded = super()._again(model, index, inputs)
        self._start_afresh()
        whole = self._whole_loss(model, self._leaves())["loss"].detach()
        return encoded if not whole.isfinite() or whole == self._first_loss else {"loss": whole}

    def _whole_loss(self, model: nn.Module, joined: Any) -> dict[str, Any]:
        self._context.streams.seed(*self._key, "combine")
        if self._metrics:  # every rank runs it on the whole batch, so one rank's calls of a metric are all that count
            self._metrics.begin_item(self.count, counts=self._context.world.rank == 0)
        with self._context.precision.computing():
            return as_metrics(self._function(model, map_tensors(Tensor.clone, joined)))  # it may edit them

    def _leaves(self) -> Any:
        return map_tensors(lambda each: each.detach().requires_grad_(_is_inexact(each)), self._joined)


def _check(encoding: Any) -> None:
    if isinstance(encoding, Mapping | list | tuple) and encoding:
        for part in encoding.values() if isinstance(encoding, Mapping) else encoding:
            _check(part)
    elif not isinstance(encoding, Tensor) or not encoding.dim():
        found = "a single number" if isinstance(encoding, Tensor) else type(encoding).__name__
        raise ToolkitError(
            f"With combine=, the first function must return tensors with a leading axis of samples, alone or in a "
            f"tuple or dict, but it gave {found}. Compute the loss and the metrics in the combining function."
        )


def _join(encodings: list[Any]) -> Any:
    outlines = [map_tensors(lambda each: f"(n, {', '.join(map(str, each.shape[1:]))})", each) for each in encodings]
    for index, outline in enumerate(outlines):
        if repr(outline) != repr(outlines[0]):
            raise ToolkitError(
                f"Micro-batch 0 was encoded as {outlines[0]} and micro-batch {index} as {outline}, which cannot be "
                "joined. Pool or pad the encodings, so that only their first axis varies."
            )
    columns = iter(zip(*map(tensors_in, encodings), strict=True))
    return map_tensors(lambda _: torch.cat(next(columns)), encodings[0])


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
