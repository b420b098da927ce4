"""Micro-batches from a data set that can only be iterated.

Such a data set cannot be entered in the middle, so every rank reads all of it and keeps its own micro-batches.
"""

import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from toolkit.errors import ToolkitError
from toolkit.runtime.context import Context
from toolkit.runtime.loader import Collate, Loader, one_thread
from toolkit.runtime.tensors import tensor_digest

_END = object()


class StreamLoader(Loader):
    """When the data set ends it is iterated again, after `set_epoch` if it has that.

    A resume hands it its `state_dict` if it has one, and otherwise reads the present epoch up to where the run was.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        dataset: Iterable[Any],
        batch_size: int,
        micro_batch_size: int,
        collate: Collate | None,
    ) -> None:
        super().__init__(context, name, batch_size, micro_batch_size)
        if isinstance(dataset, Iterator):
            raise ToolkitError(
                f"run.loader got {type(dataset).__name__}, which can be read only once. Pass an object whose "
                "__iter__ starts from the beginning."
            )
        self._dataset: Any = dataset
        self._collate = collate or default_collate
        self._is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._epoch = self._offset = self._to_skip = 0
        self._samples: Iterator[Any] | None = None
        self._compared = False

    @property
    def epoch(self) -> float:
        """How many epochs have been completed."""
        return self._epoch

    def steps_for(self, epochs: float) -> int:
        raise ToolkitError("A stream's length is not known, so epochs cannot be turned into steps. Set steps.")

    def state_dict(self) -> dict[str, Any]:
        own = copy.deepcopy(self._dataset.state_dict()) if self._is_stateful else None
        return {"epoch": self._epoch, "offset": self._offset + self._to_skip, "dataset": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._samples = state["epoch"], None
        self._offset, self._to_skip = (state["offset"], 0) if self._is_stateful else (0, state["offset"])
        if self._is_stateful:
            self._dataset.load_state_dict(state["dataset"])

    def _load(self) -> list[Any]:
        loaded = []
        with one_thread():
            for _ in range(self._to_skip):
                self._next_sample()
                self._context.events.alive()
            self._to_skip = 0
            for index in range(self._count):
                samples = [self._next_sample() for _ in range(self.micro_batch_size)]
                if not self._compared:
                    self._compare_with_other_ranks(samples)
                if index in self._own:
                    loaded.append(self._collate(samples))
        return loaded

    def _next_sample(self) -> Any:
        while True:
            if self._samples is None:
                self._context.streams.seed("stream", self._name, self._epoch)
                if hasattr(self._dataset, "set_epoch"):
                    self._dataset.set_epoch(self._epoch)
                self._samples = iter(self._dataset)
            self._context.streams.seed("stream", self._name, self._epoch, self._offset)
            if (sample := next(self._samples, _END)) is not _END:
                self._offset += 1
                return sample
            if not self._offset:
                raise ToolkitError(
                    f"The stream gave no sample in its epoch {self._epoch + 1}. Check its path and filters."
                )
            self._epoch, self._offset, self._samples = self._epoch + 1, 0, None

    def _compare_with_other_ranks(self, samples: list[Any]) -> None:
        self._compared = True
        digests = [_digest(sample) for sample in samples]
        if any(other != digests for other in self._context.world.gather("a stream's first batch", digests)):
            raise ToolkitError(
                "The stream gave the ranks different samples, so the result would depend on their number. "
                "Do not split it by rank, and seed any generator of its own: the loader shares it out."
            )


def _digest(sample: Any) -> object:
    """Of a sample's numbers and text. Other objects have no spelling that ranks would share."""
    if isinstance(sample, Mapping | list | tuple):
        return [_digest(part) for part in (sample.values() if isinstance(sample, Mapping) else sample)]
    if isinstance(sample, torch.Tensor):
        return tensor_digest(sample)
    if isinstance(sample, np.ndarray) and sample.dtype != object:
        return zlib.crc32(sample.tobytes())
    return repr(sample) if isinstance(sample, str | bytes | int | float) else None
