"""An endless stream of global batches, of which each rank loads only its own micro-batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import torch

from toolkit.config.validate import check_batch_sizes
from toolkit.core.context import Context
from toolkit.core.plugins import is_watched
from toolkit.errors import ToolkitError

Collate = Callable[[Any], Any]


@dataclass(frozen=True)
class Batch:
    """What `next(loader)` gives, for `learner.update` or `run.map`. This rank has `own` of `count` micro-batches."""

    count: int
    own: dict[int, Any]
    # The number of samples in each, unless all have the same.
    sample_counts: list[int] | None = None

    def __iter__(self) -> Iterator[Any]:
        raise ToolkitError(
            "A batch is spread over the ranks and cannot be unpacked. Unpack the micro-batch that your loss "
            "function gets, or look at each one with run.map(fn, batch)."
        )


class Sizes(NamedTuple):
    """A loader with `batches=` has only the last, and any other only the first two."""

    batch_size: Any
    micro_batch_size: Any
    micro_batches: Any


class Loader(ABC):
    """Made by `run.loader`, and read with `next`. Epochs follow one another without a gap, so every batch is full.

    The loop may set `batch_size` and `micro_batch_size`, or with `batches=`, `micro_batches`.
    """

    def __init__(self, context: Context, name: str, sizes: Sizes) -> None:
        self._context, self._name = context, name
        # Without a size for them, a batch is one micro-batch, however its size changes.
        self._is_one_piece = sizes.micro_batch_size is None
        self._use(self._completed(sizes))
        self._set_up_with = self.sizes
        self.loads, self.samples_served, self.seconds_waited = 0, 0, 0.0
        self._seed = context.streams.root

    @property
    @abstractmethod
    def epoch(self) -> float:
        """How many epochs have been served."""

    @abstractmethod
    def steps_for(self, epochs: float) -> int:
        """The fewest steps, at one batch a step, that cover `epochs` epochs."""

    @property
    def sizes(self) -> Sizes:
        """Those of the next batch."""
        return self._completed(Sizes(self.batch_size, self.micro_batch_size, self.micro_batches))

    @property
    def count(self) -> int:
        """The number of micro-batches in the next batch."""
        return self._count_for(self.sizes)

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        began = perf_counter()
        context, loaded, self.loads = self._context, list[Any](), self.loads + 1
        with context.apart("next(loader)"):
            if self._seed != context.streams.root:
                self._seed = context.streams.root
                self._reseed()
            if self._in_use != (self.batch_size, self.micro_batch_size, self.micro_batches):
                self._resize()
            hooks = context.plugins.start("loading", is_watched(self.loads) or context.is_last_step, self, loaded)
            loaded += self._load()
            hooks.resume([])
        batch = Batch(self._count, dict(zip(self._own, loaded, strict=True)), self._sample_counts())
        self.samples_served += sum(batch.sample_counts) if batch.sample_counts else self.batch_size
        self.seconds_waited += perf_counter() - began
        return batch

    def end_set_up(self) -> None:
        self._set_up_with = self.sizes
        if self._context.loops_begun > 1:  # this loop may have no use for its workers
            self.close()

    def resized(self) -> list[list[int | None]] | None:
        """For a checkpoint, if the loop has changed the sizes: those that the set-up left, and the present ones."""
        return None if self.sizes == self._set_up_with else [list(self._set_up_with), list(self.sizes)]

    def restore_sizes(self, resized: list[list[int | None]] | None) -> None:
        """Unless the set-up now gives others, as a branch's may."""
        if resized and Sizes(*resized[0]) == self._set_up_with:
            self._use(Sizes(*resized[1]))
        elif resized:
            self._context.notify(f"The batch size of {self._name} starts again from its new setting.")

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any], notes: Any) -> None: ...

    @abstractmethod
    def is_as_in(self, state: dict[str, Any]) -> bool:
        """Whether `state` is that of a loader of this data, as far as can be told."""

    @abstractmethod
    def sources(self) -> dict[str, Any]:
        """The experiment's objects that make the micro-batches."""

    def samplers(self) -> dict[str, Any]:
        """Those that choose the samples. What they change in themselves is state, and no cache."""
        return {}

    def notes(self) -> Any:
        """What a checkpoint holds beside `state_dict`, and outside its digest."""
        return None

    def close(self) -> None:  # noqa: B027
        """End any workers. The next batch starts them again."""

    def _resize(self) -> None:
        if self._is_one_piece and self.micro_batch_size not in (self._in_use.micro_batch_size, self.batch_size):
            raise ToolkitError("To change a loader's micro_batch_size in the loop, give run.loader a first one.")
        if any(each != self.sizes for each in self._context.world.gather("a change of the batch size", self.sizes)):
            raise ToolkitError("The ranks gave a loader different batch sizes. Set the whole batch's size on each.")
        self._use(self.sizes)
        self.close()

    def _use(self, sizes: Sizes) -> None:
        self._count = self._count_for(sizes)
        self._own = self._context.world.share(self._count)
        self.batch_size, self.micro_batch_size, self.micro_batches = self._in_use = sizes

    def _completed(self, sizes: Sizes) -> Sizes:
        return sizes._replace(micro_batch_size=sizes.batch_size) if self._is_one_piece else sizes

    def _count_for(self, sizes: Sizes) -> int:
        """The number of micro-batches in a batch. It refuses sizes that do not fit."""
        if sizes.micro_batches is not None:
            raise ToolkitError("micro_batches goes with batches=. Without that, set batch_size and micro_batch_size.")
        check_batch_sizes(sizes.batch_size, sizes.micro_batch_size)
        return int(sizes.batch_size // sizes.micro_batch_size)

    def _sample_counts(self) -> list[int] | None:
        """Of the batch that was just loaded."""
        return None

    @abstractmethod
    def _reseed(self) -> None:
        """The set-up's own seed has entered the streams since this loader was made or last used."""

    @abstractmethod
    def _load(self) -> list[Any]:
        """This rank's micro-batches of the next batch."""


@contextmanager
def one_thread() -> Iterator[None]:
    """Workers have one thread, and a sum's rounding depends on the thread count."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
