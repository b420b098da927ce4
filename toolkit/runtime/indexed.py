"""Micro-batches from a data set that can be indexed: in any order, from any position, in any process."""

import itertools
import math
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from toolkit.config.validate import POSITIVE, whole
from toolkit.errors import ToolkitError
from toolkit.launcher import shared_memory
from toolkit.launcher.events import STOP_SIGNALS
from toolkit.runtime.context import Context
from toolkit.runtime.loader import Collate, Loader, one_thread
from toolkit.runtime.order import SampleOrder, WeightedOrder
from toolkit.runtime.rng import Streams
from toolkit.runtime.tensors import tensor_digest

_MOST_PARTS = 32


def fetch(dataset: Any, indices: list[int], collate: Collate | None) -> Any:
    """As torch's own loader does it: through `__getitems__`, where the data set has one."""
    if collate is None and type(dataset) is TensorDataset:  # the same result, without a Python call for each sample
        return list(dataset[torch.tensor(indices)])
    fetch_many = getattr(dataset, "__getitems__", None)
    return (collate or default_collate)(fetch_many(indices) if fetch_many else [dataset[index] for index in indices])


def is_indexed(dataset: Any) -> bool:
    return not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def size_of(dataset: Any, call: str) -> int:
    if not is_indexed(dataset):
        raise ToolkitError(
            f"{call} needs a list or a data set with __len__ and __getitem__, but got {type(dataset).__name__}."
        )
    return len(dataset)


class IndexedLoader(Loader):
    def __init__(
        self,
        context: Context,
        name: str,
        dataset: Any,
        *,
        batch_size: int,
        micro_batch_size: int,
        shuffle: bool,
        weights: Any,
        collate: Collate | None,
        workers: int,
        prefetch: int,
    ) -> None:
        super().__init__(context, name, batch_size, micro_batch_size)
        whole(0).check("workers", workers)
        whole(1).check("prefetch", prefetch)
        if workers and (shortage := shared_memory.shortage()):
            context.notify(shortage)
        self.size = size_of(dataset, "run.loader")
        if not self.size:
            raise ToolkitError("run.loader got a data set with no samples. Check the data's path and filters.")
        self._workers, self._prefetch, seed = workers, prefetch, context.job.config["seed"]
        order = (
            SampleOrder(self.size, shuffle, seed, name)
            if weights is None
            else WeightedOrder(weights, self.size, seed, name)
        )
        # A worker cannot touch CUDA, so it has no generator to seed there.
        streams = Streams(seed, torch.device("cpu")) if workers else context.streams
        self._source = _MicroBatches(dataset, order, micro_batch_size, collate, streams, name)
        self._dataset, self._contents = dataset, _hash_if_in_memory(dataset)
        self._forked_with: object = None
        self._position = 0
        self._prefetched: Iterator[Any] | None = None

    @property
    def epoch(self) -> float:
        return self._position / self.size

    def steps_for(self, epochs: float) -> int:
        POSITIVE.check("epochs", epochs)
        return math.ceil(round(epochs * self.size) / self.batch_size)

    def _load(self) -> list[Any]:
        if self._workers and self._own:
            # Workers have a copy of the data set, and the loop may have set an attribute of ours, as a curriculum does.
            if (attributes := _attributes(self._dataset)) != self._forked_with:
                self.close()
                self._forked_with = attributes
            if self._prefetched is None:
                self._prefetched = self._start_workers()
            loaded = list(itertools.islice(self._prefetched, len(self._own)))
        else:
            with one_thread():
                loaded = [self._source[self._position + index * self.micro_batch_size] for index in self._own]
        for micro_batch in loaded:
            if isinstance(micro_batch, ToolkitError):
                raise micro_batch
        self._position += self.batch_size
        return loaded

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "size": self.size, "contents": self._contents}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["size"], state["contents"]) != (self.size, self._contents):
            sizes = f"had {state['size']} samples, has {self.size}"
            self._context.accept_change(f"data: {self._name} {sizes if state['size'] != self.size else 'differs'}")
        self._position = state["position"]
        self.close()

    def close(self) -> None:
        if self._prefetched is not None:
            self._prefetched._shutdown_workers()  # type: ignore[attr-defined]
            self._prefetched = None

    def _start_workers(self) -> Iterator[Any]:
        batches = itertools.count(self._position, self.batch_size)
        return iter(
            DataLoader(
                self._source,
                batch_size=None,
                sampler=(start + index * self.micro_batch_size for start in batches for index in self._own),
                collate_fn=_unchanged,
                num_workers=self._workers,
                prefetch_factor=math.ceil(self._prefetch * len(self._own) / self._workers),
                pin_memory=self._context.world.device.type == "cuda",
                multiprocessing_context="fork",
                worker_init_fn=_leave_stopping_to_the_rank,
            )
        )


class _MicroBatches(Dataset[Any]):
    """The micro-batch that starts at each position of the stream, the same in whichever process loads it."""

    def __init__(
        self,
        dataset: Any,
        order: SampleOrder | WeightedOrder,
        size: int,
        collate: Collate | None,
        streams: Streams,
        name: str,
    ) -> None:
        self._dataset, self._order, self._size, self._collate, self._name = dataset, order, size, collate, name
        self._streams = streams

    def __getitem__(self, position: int) -> Any:
        self._streams.seed("load", self._name, position)
        try:
            return fetch(self._dataset, self._order.indices(position, self._size), self._collate)
        except ToolkitError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _attributes(value: Any, depth: int = 4) -> object:
    """Something that changes when an attribute of `value`, or of an object that it holds, is set."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    looked_into = parts if depth and len(parts) <= _MOST_PARTS else ()
    values = looked_into.values() if isinstance(looked_into, Mapping) else looked_into
    return id(value), len(parts), [_attributes(each, depth - 1) for each in values]


def _hash_if_in_memory(dataset: Any) -> list[str] | None:
    if isinstance(dataset, Subset):
        return [tensor_digest(torch.as_tensor(dataset.indices)), *(_hash_if_in_memory(dataset.dataset) or [])]
    if isinstance(dataset, np.ndarray) and not isinstance(dataset, np.memmap) and dataset.dtype.kind in "biuf":
        return [tensor_digest(torch.tensor(np.ascontiguousarray(dataset).view(np.uint8)))]
    tensors = dataset.tensors if isinstance(dataset, TensorDataset) else [dataset]
    return [tensor_digest(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)] or None


def _unchanged(micro_batch: Any) -> Any:
    return micro_batch


def _leave_stopping_to_the_rank(worker: int) -> None:
    # Slurm and docker signal every process; a worker that died of it would fail the step before the save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    usual = sys.excepthook
    # When its rank is killed, a worker's thread reports the broken connection, which is no news.
    sys.excepthook = lambda kind, *rest: None if issubclass(kind, ConnectionError | EOFError) else usual(kind, *rest)
