"""Micro-batches from a data set that can be indexed: in any order, from any position, in any process."""

import itertools
import math
import signal
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from toolkit.config.validate import POSITIVE, whole
from toolkit.core.context import Context
from toolkit.core.data.loader import Collate, Loader, Sizes, one_thread
from toolkit.core.data.order import SampleOrder, WeightedOrder
from toolkit.core.device import HOST
from toolkit.core.seeds import RandomStreams
from toolkit.core.tensors import tensor_digest
from toolkit.core.variables.snapshot import Snapshot
from toolkit.errors import ToolkitError
from toolkit.launcher import shared_memory
from toolkit.protocol.events import STOP_SIGNALS
from toolkit.system.pytorch import stop_workers

# A micro-batch: its position in the loader's stream of samples, and their number or their indices.
Request = tuple[int, int | list[int]]


def fetch(dataset: Any, indices: list[int], collate: Collate | None) -> Any:
    """As torch's own loader does it: through `__getitems__`, where the data set has one."""
    if collate is None and type(dataset) is TensorDataset:  # the same result, without a Python call for each sample
        return list(dataset[torch.tensor(indices, device=HOST)])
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
        sizes: Sizes,
        *,
        shuffle: bool,
        weights: Any,
        collate: Collate | None,
        workers: int,
        prefetch: int,
    ) -> None:
        super().__init__(context, name, sizes)
        whole(0).check("workers", workers)
        whole(1).check("prefetch", prefetch)
        if workers and (shortage := shared_memory.shortage()):
            context.notify(shortage)
        self.size = size_of(dataset, "run.loader")
        if not self.size:
            raise ToolkitError("run.loader got a data set with no samples. Check the data's path and filters.")
        self.workers, self._prefetch, seed = workers, prefetch, self._seed
        self._order = (
            SampleOrder(self.size, shuffle, seed, name)
            if weights is None
            else WeightedOrder(weights, self.size, seed, name)
        )
        streams = context.streams.without_gpu() if workers else context.streams
        self._source = _MicroBatches(dataset, self._order, collate, streams, name)
        self._dataset, self._contents = dataset, _hash_if_in_memory(dataset)
        self._collate = collate
        # The data set as the workers have it, and the step at which they got it, if it can tell.
        self._forked_with: Snapshot | None = None
        self._forked_at: int | None = None
        self.position = 0
        # The micro-batches of the latest batch.
        self.requests: list[Request] = []
        self._prefetched: Iterator[Any] | None = None

    @property
    def epoch(self) -> float:
        return self.position / self.size

    def steps_for(self, epochs: float) -> int:
        POSITIVE.check("epochs", epochs)
        return math.ceil(round(epochs * self.size) / int(self.batch_size))

    def _reseed(self) -> None:
        self._order.reseed(self._seed)
        self.close()

    def own_requests(self) -> list[Request]:
        return [self.requests[index] for index in self._own]

    def load_here(self, request: Request, purpose: str = "load") -> Any:
        with one_thread():
            return _unless_an_error(self._source.load(request, purpose))

    def look(self) -> Snapshot:
        return Snapshot(self._context.own_code, self.sources(), glance=True, narrow=True)

    def keep_workers(self) -> None:
        """What has changed in the data set since they began came only from loading."""
        self._forked_with = self._forked_with and self.look()

    def _load(self) -> list[Any]:
        self.requests = self._advance()
        if self.workers and self._own:
            if self._workers_are_outdated():
                self.close()
            if self._prefetched is None:
                self._prefetched = self._start_workers()
            loaded = list(map(_unless_an_error, itertools.islice(self._prefetched, len(self._own))))
        else:
            with self._context.caches.filled_in(self.sources()) if self.loads == 1 else nullcontext():
                loaded = list(map(self.load_here, self.own_requests()))
        return loaded

    def _advance(self) -> list[Request]:
        """Move on by one batch, and return it."""
        self.position += self.batch_size
        return self._batch_at(self.position - self.batch_size)

    def _coming(self) -> Iterator[list[Request]]:
        """The batches after the latest, for workers to load ahead."""
        return map(self._batch_at, itertools.count(self.position, self.batch_size))

    def _batch_at(self, position: int) -> list[Request]:
        size = self.micro_batch_size
        return [(start, size) for start in range(position, position + self.batch_size, size)]

    def _workers_are_outdated(self) -> bool:
        """They have a copy of the data set, and the loop may have changed ours, as a curriculum does."""
        if self._forked_with is None:
            return False
        return self._forked_at not in (None, self._context.step) or bool(self._forked_with.changes())

    def sources(self) -> dict[str, Any]:
        return {"dataset": self._dataset, "collate": self._collate}

    def is_as_in(self, state: dict[str, Any]) -> bool:
        return (state.get("size"), state.get("contents")) == (self.size, self._contents)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "size": self.size, "contents": self._contents}

    def load_state_dict(self, state: dict[str, Any], notes: Any) -> None:
        if not self.is_as_in(state):
            sizes = f"had {state['size']} samples, has {self.size}"
            self._context.accept_change(f"data: {self._name} {sizes if state['size'] != self.size else 'differs'}")
        self.position = state["position"]
        self.close()

    def close(self) -> None:
        if self._prefetched is not None:
            stop_workers(self._prefetched)
            self._prefetched = self._forked_with = None

    def _start_workers(self) -> Iterator[Any]:
        watch = self._forked_with = self.look()
        has_the_run = any(type(group[0]).__name__ == "Run" for group in watch.groups)
        asks_the_step = has_the_run and any("step" in each.__code__.co_names for each in watch.functions())
        self._forked_at = self._context.step or 0 if asks_the_step else None
        batches = itertools.chain([self.requests], self._coming())
        return iter(
            DataLoader(
                self._source,
                batch_size=None,
                sampler=(batch[index] for batch in batches for index in self._own),
                collate_fn=_unchanged,
                num_workers=self.workers,
                prefetch_factor=math.ceil(self._prefetch * len(self._own) / self.workers),
                pin_memory=self._context.world.device.type != "cpu",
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
        collate: Collate | None,
        streams: RandomStreams,
        name: str,
    ) -> None:
        self._dataset, self._order, self._collate, self._name = dataset, order, collate, name
        self._streams = streams

    def __getitem__(self, request: Request) -> Any:
        return self.load(request, "load")

    def load(self, request: Request, purpose: str) -> Any:
        position, samples = request
        self._streams.seed(purpose, self._name, position)
        try:
            indices = list(samples) if isinstance(samples, list) else self._order.indices(position, samples)
            return fetch(self._dataset, indices, self._collate)
        except ToolkitError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _unless_an_error(micro_batch: Any) -> Any:
    if isinstance(micro_batch, ToolkitError):
        raise micro_batch
    return micro_batch


def _hash_if_in_memory(dataset: Any) -> list[str] | None:
    if isinstance(dataset, Subset):
        indices = torch.as_tensor(dataset.indices, device=HOST)
        return [tensor_digest(indices), *(_hash_if_in_memory(dataset.dataset) or [])]
    if isinstance(dataset, np.ndarray) and not isinstance(dataset, np.memmap) and dataset.dtype.kind in "biuf":
        return [tensor_digest(torch.tensor(np.ascontiguousarray(dataset).view(np.uint8), device=HOST))]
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
