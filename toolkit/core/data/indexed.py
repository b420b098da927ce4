"""Micro-batches from a data set that can be indexed: in any order, from any position, in any process."""

import itertools
import math
import signal
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from toolkit.checks.schedule import is_repeated, is_watched
from toolkit.config.validate import POSITIVE, whole
from toolkit.core.context import Context
from toolkit.core.data.loader import Collate, Loader, one_thread
from toolkit.core.data.order import SampleOrder, WeightedOrder
from toolkit.core.seeds import RandomStreams
from toolkit.core.tensors import tensor_digest, value_digest
from toolkit.core.variables.lines import line_that_changes
from toolkit.core.variables.snapshot import Snapshot
from toolkit.errors import ToolkitError
from toolkit.launcher import shared_memory
from toolkit.protocol.events import STOP_SIGNALS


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
        self._workers, self._prefetch, seed = workers, prefetch, self._seed
        self._order = (
            SampleOrder(self.size, shuffle, seed, name)
            if weights is None
            else WeightedOrder(weights, self.size, seed, name)
        )
        streams = context.streams.without_cuda() if workers else context.streams
        self._source = _MicroBatches(dataset, self._order, micro_batch_size, collate, streams, name)
        self._dataset, self._contents = dataset, _hash_if_in_memory(dataset)
        self._collate, self._loads = collate, 0
        # The data set as the workers have it, and the step at which they got it, if it can tell.
        self._forked_with: Snapshot | None = None
        self._forked_at: int | None = None
        self._position = 0
        self._prefetched: Iterator[Any] | None = None

    @property
    def epoch(self) -> float:
        return self._position / self.size

    def steps_for(self, epochs: float) -> int:
        POSITIVE.check("epochs", epochs)
        return math.ceil(round(epochs * self.size) / self.batch_size)

    def _reseed(self) -> None:
        self._order.reseed(self._seed)
        self.close()

    def _load(self) -> list[Any]:
        self._loads += 1
        positions = [self._position + index * self.micro_batch_size for index in self._own]
        is_due = is_repeated(self._loads) or self._context.is_last_step or (self._workers and is_watched(self._loads))
        is_sampled = is_due and self._context.is_exact
        if self._workers and self._own:
            if self._workers_are_outdated():
                self.close()
            if self._prefetched is None:
                self._prefetched = self._start_workers()
            loaded = list(map(_unless_an_error, itertools.islice(self._prefetched, len(self._own))))
        else:
            with self._context.caches.filled_in(self.sources()) if self._loads == 1 else nullcontext():
                loaded = list(map(self._load_here, positions))
        if is_sampled:
            self._load_again(positions, loaded)
        self._position += self.batch_size
        return loaded

    def _load_here(self, position: int) -> Any:
        with one_thread():
            return _unless_an_error(self._source[position])

    def _workers_are_outdated(self) -> bool:
        """They have a copy of the data set, and the loop may have changed ours, as a curriculum does."""
        if self._forked_with is None:
            return False
        return self._forked_at not in (None, self._context.step) or bool(self._forked_with.changes())

    def _look(self) -> Snapshot:
        return Snapshot(self._context.own_code, self.sources(), glance=True, narrow=True)

    def _load_again(self, positions: list[int], loaded: list[Any]) -> None:
        """A micro-batch must be the same whenever and wherever it is loaded, and draw as many random numbers."""
        watch = self._look()
        # Under workers these are this process's first loads, so only they show what the data set fills in.
        with self._context.caches.filled_in(self.sources()) if self._workers and self._loads == 1 else nullcontext():
            self._compare_loads(watch, positions, loaded)
        self._context.caches.add(watch, changes := watch.changes())
        if self._workers:  # the next workers must not inherit a connection or a native handle
            watch.undo(changes)
        if self._forked_with:
            self._forked_with = self._look()

    def _compare_loads(self, watch: Snapshot, positions: list[int], loaded: list[Any]) -> None:
        world = self._context.world
        for position in positions[-1:]:
            expected = value_digest(loaded[-1])
            if self._workers and expected != value_digest(self._load_here(position)):
                self._refuse(watch, "in a worker and in its rank")
            drawn_to = self._context.streams.position()
            # With other draws in between, so that an augmentation which edits its sample leaves a trace.
            with one_thread():
                self._source.load(position, "another time")
            if (expected, drawn_to) != (value_digest(self._load_here(position)), self._context.streams.position()):
                self._refuse(watch, "when it was loaded again, or has cached a random one")
        if self._loads == 1 and world.size > 1:
            first = value_digest(self._load_here(self._position))
            if any(each != first for each in world.gather("a loader's first batch", first)):
                self._refuse(watch, "on different ranks")

    def _refuse(self, watch: Snapshot, where: str) -> NoReturn:
        cause = next(iter(watch.changes()), None)
        line = (line_that_changes(watch, cause) if cause else "") or self._context.own_code.here()
        raise ToolkitError(
            f"The data set gave different samples for one micro-batch {where}"
            + (f", and loading changes '{watch.spell(cause)}'" if cause else "")
            + ". The result would depend on the numbers of ranks and workers. A sample must follow from its index "
            f"and the global generators, which the run seeds, and loading it must change nothing.{line}"
        )

    def sources(self) -> dict[str, Any]:
        return {"dataset": self._dataset, "collate": self._collate}

    def is_as_in(self, state: dict[str, Any]) -> bool:
        return (state.get("size"), state.get("contents")) == (self.size, self._contents)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "size": self.size, "contents": self._contents}

    def load_state_dict(self, state: dict[str, Any], notes: Any) -> None:
        if not self.is_as_in(state):
            sizes = f"had {state['size']} samples, has {self.size}"
            self._context.accept_change(f"data: {self._name} {sizes if state['size'] != self.size else 'differs'}")
        self._position = state["position"]
        self.close()

    def close(self) -> None:
        if self._prefetched is not None:
            self._prefetched._shutdown_workers()  # type: ignore[attr-defined]
            self._prefetched = self._forked_with = None

    def _start_workers(self) -> Iterator[Any]:
        watch = self._forked_with = self._look()
        has_the_run = any(type(group[0]).__name__ == "Run" for group in watch.groups)
        asks_the_step = has_the_run and any("step" in each.__code__.co_names for each in watch.functions())
        self._forked_at = self._context.step or 0 if asks_the_step else None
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
        streams: RandomStreams,
        name: str,
    ) -> None:
        self._dataset, self._order, self._size, self._collate, self._name = dataset, order, size, collate, name
        self._streams = streams

    def __getitem__(self, position: int) -> Any:
        return self.load(position, "load")

    def load(self, position: int, purpose: str) -> Any:
        self._streams.seed(purpose, self._name, position)
        try:
            return fetch(self._dataset, self._order.indices(position, self._size), self._collate)
        except ToolkitError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _unless_an_error(micro_batch: Any) -> Any:
    if isinstance(micro_batch, ToolkitError):
        raise micro_batch
    return micro_batch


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
