"""An endless stream of global batches, of which each rank loads only its own micro-batches."""

import itertools
import math
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from toolkit.config.validate import POSITIVE, check_batch_sizes, whole
from toolkit.errors import ToolkitError
from toolkit.launcher import shared_memory
from toolkit.launcher.events import STOP_SIGNALS
from toolkit.runtime.context import Context
from toolkit.runtime.order import SampleOrder
from toolkit.runtime.rng import Streams
from toolkit.runtime.tensors import tensor_digest
from toolkit.runtime.tree import share_of

Collate = Callable[[Any], Any]


@dataclass(frozen=True)
class Batch:
    """One global batch of `count` equal micro-batches, for `learner.update` or `run.map`. This rank has `own`."""

    count: int
    own: dict[int, Any]

    def __iter__(self) -> Iterator[Any]:
        raise ToolkitError(
            "A batch is spread over the ranks and cannot be unpacked. Unpack the micro-batch that your loss "
            "function gets, or look at each one with run.map(fn, batch)."
        )


def fetch(dataset: Any, indices: list[int], collate: Collate | None) -> Any:
    """As torch's own loader does it: through `__getitems__`, where the data set has one."""
    fetch_many = getattr(dataset, "__getitems__", None)
    return (collate or default_collate)(fetch_many(indices) if fetch_many else [dataset[index] for index in indices])


def size_of(dataset: Any, call: str) -> int:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ToolkitError(
            f"{call} needs a list or a data set with __len__ and __getitem__, but got {type(dataset).__name__}."
        )
    return len(dataset)


class Loader:
    """Made by `run.loader`. Epochs follow one another without a gap, so every batch is full and no sample is lost."""

    def __init__(
        self,
        context: Context,
        name: str,
        dataset: Any,
        *,
        batch_size: int,
        micro_batch_size: int,
        shuffle: bool,
        collate: Collate | None,
        workers: int,
        prefetch: int,
    ) -> None:
        check_batch_sizes(batch_size, micro_batch_size)
        whole(0).check("workers", workers)
        whole(1).check("prefetch", prefetch)
        if workers and (shortage := shared_memory.shortage()):
            context.notify(shortage)
        self.size = size_of(dataset, "run.loader")
        if not self.size:
            raise ToolkitError("run.loader got a data set with no samples. Check the data's path and filters.")
        self.batch_size, self.micro_batch_size = batch_size, micro_batch_size
        self._context, self._name, self._workers, self._prefetch = context, name, workers, prefetch
        self._count = batch_size // micro_batch_size
        self._own = share_of(self._count, context.world.rank, context.world.size)
        order = SampleOrder(self.size, shuffle, context.job.config["seed"], name)
        self._source = _MicroBatches(dataset, order, micro_batch_size, collate, context.job.config["seed"], name)
        self._contents = _hash_if_in_memory(dataset) if context.world.rank == 0 else None
        self._position = 0
        self._prefetched: Iterator[Any] | None = None

    @property
    def epoch(self) -> float:
        """How many epochs have been served."""
        return self._position / self.size

    def steps_for(self, epochs: float) -> int:
        """The fewest steps, at one batch a step, that cover `epochs` epochs."""
        POSITIVE.check("epochs", epochs)
        return math.ceil(round(epochs * self.size) / self.batch_size)

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        with self._context.apart("next(loader)"):
            if self._workers and self._own:
                if self._prefetched is None:
                    self._prefetched = self._start_workers()
                loaded = list(itertools.islice(self._prefetched, len(self._own)))
            else:
                with _one_thread():
                    loaded = [self._source[self._position + index * self.micro_batch_size] for index in self._own]
        for micro_batch in loaded:
            if isinstance(micro_batch, ToolkitError):
                raise micro_batch
        self._position += self.batch_size
        return Batch(self._count, dict(zip(self._own, loaded, strict=True)))

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "size": self.size, "contents": self._contents}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._context.world.rank == 0 and (state["size"], state["contents"]) != (self.size, self._contents):
            sizes = f"had {state['size']} samples, has {self.size}"
            self._context.accept_change(f"data: {self._name} {sizes if state['size'] != self.size else 'differs'}")
        self._position = state["position"]
        self.close()

    def close(self) -> None:
        """End the workers. The next batch starts them again."""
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
                worker_init_fn=_leave_signals_to_the_rank,
            )
        )


class _MicroBatches(Dataset[Any]):
    """The micro-batch that starts at each position of the stream, the same in whichever process loads it."""

    def __init__(
        self, dataset: Any, order: SampleOrder, size: int, collate: Collate | None, seed: int, name: str
    ) -> None:
        self._dataset, self._order, self._size, self._collate, self._name = dataset, order, size, collate, name
        # A worker cannot touch CUDA, so loading never seeds it.
        self._streams = Streams(seed, torch.device("cpu"))

    def __getitem__(self, position: int) -> Any:
        self._streams.seed("load", self._name, position)
        try:
            return fetch(self._dataset, self._order.indices(position, self._size), self._collate)
        except ToolkitError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


@contextmanager
def _one_thread() -> Iterator[None]:
    """Workers have one thread, and a sum's rounding depends on the thread count."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _hash_if_in_memory(dataset: Any) -> list[str] | None:
    if isinstance(dataset, np.ndarray) and not isinstance(dataset, np.memmap) and dataset.dtype.kind in "biuf":
        return [tensor_digest(torch.tensor(np.ascontiguousarray(dataset).view(np.uint8)))]
    tensors = dataset.tensors if isinstance(dataset, TensorDataset) else [dataset]
    return [tensor_digest(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)] or None


def _unchanged(micro_batch: Any) -> Any:
    return micro_batch


def _leave_signals_to_the_rank(worker: int) -> None:
    # Slurm and docker signal every process; a worker that died of it would fail the step before the save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
