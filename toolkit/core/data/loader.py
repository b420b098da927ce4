"""An endless stream of global batches, of which each rank loads only its own micro-batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from toolkit.config.validate import check_batch_sizes
from toolkit.core.context import Context
from toolkit.core.plugins import is_watched
from toolkit.errors import ToolkitError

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


class Loader(ABC):
    """Made by `run.loader`. Epochs follow one another without a gap, so every batch is full and no sample is lost."""

    def __init__(self, context: Context, name: str, batch_size: int, micro_batch_size: int) -> None:
        check_batch_sizes(batch_size, micro_batch_size)
        self.batch_size, self.micro_batch_size = batch_size, micro_batch_size
        self._context, self._name = context, name
        self._count = batch_size // micro_batch_size
        self._own = context.world.share(self._count)
        self.loads, self.samples_served, self.seconds_waited = 0, 0, 0.0
        self._seed = context.streams.root

    @property
    @abstractmethod
    def epoch(self) -> float:
        """How many epochs have been served."""

    @abstractmethod
    def steps_for(self, epochs: float) -> int:
        """The fewest steps, at one batch a step, that cover `epochs` epochs."""

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        began = perf_counter()
        if self._seed != self._context.streams.root:
            self._seed = self._context.streams.root
            self._reseed()
        context, loaded, self.loads = self._context, list[Any](), self.loads + 1
        with context.apart("next(loader)"):
            hooks = context.plugins.start("loading", is_watched(self.loads) or context.is_last_step, self, loaded)
            loaded += self._load()
            hooks.resume([])
        batch = Batch(self._count, dict(zip(self._own, loaded, strict=True)))
        self.samples_served += self.batch_size
        self.seconds_waited += perf_counter() - began
        return batch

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

    def notes(self) -> Any:
        """What a checkpoint holds beside `state_dict`, and outside its digest."""
        return None

    def close(self) -> None:  # noqa: B027
        """End any workers. The next batch starts them again."""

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
