"""Micro-batches that a batch sampler chooses, each a list of indices."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np

from toolkit.config.validate import POSITIVE, whole
from toolkit.core.context import Context
from toolkit.core.data.indexed import IndexedLoader, Request
from toolkit.core.data.loader import Sizes
from toolkit.errors import ToolkitError

# An epoch with more indices than both of these is taken to be endless.
_MOST_INDICES, _MOST_VISITS = 10**7, 100


class ListedLoader(IndexedLoader):
    """Every rank draws an epoch's lists at once, when the first is needed, and a checkpoint holds them.

    So a sampler may keep state of its own, which is among the loop's variables, and workers never run ahead of it.
    """

    def __init__(self, context: Context, name: str, dataset: Any, sizes: Sizes, batches: Any, **options: Any) -> None:
        if isinstance(batches, Iterator) or not (isinstance(batches, Iterable) or callable(batches)):
            raise ToolkitError(
                f"run.loader got {type(batches).__name__} as batches=, but needs the lists of each epoch anew. Pass a "
                "batch sampler, a list of lists of indices, or a function that gives them for an epoch's number."
            )
        super().__init__(context, name, dataset, sizes, shuffle=False, weights=None, **options)
        self._batches = batches
        with context.apart("run.loader"):
            first_epoch = self._draw(0)
        self._contents = [*(self._contents or []), first_epoch]
        self._lists_at_first = self._length

    @property
    def epoch(self) -> float:
        return float(self._epoch + self._served / self._length)

    def steps_for(self, epochs: float) -> int:
        """Going by the first epoch's number of lists."""
        POSITIVE.check("epochs", epochs)
        return ceil(round(epochs * self._lists_at_first) / self.count)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"epoch": self._epoch, "served": self._served}

    def notes(self) -> Any:
        return {"indices": self._indices, "bounds": self._bounds}

    def load_state_dict(self, state: dict[str, Any], notes: Any) -> None:
        super().load_state_dict(state, notes)
        self._seed = self._context.streams.root
        if notes and self.is_as_in(state):
            self._epoch, self._served = state["epoch"], state["served"]
            self._indices, self._bounds = notes["indices"], notes["bounds"]
        else:  # the user has accepted other data, which the stored lists may not fit
            self._epoch, self._served = state.get("epoch", 0), self._length

    def samplers(self) -> dict[str, Any]:
        return {"batches": self._batches}

    @property
    def _length(self) -> int:
        return len(self._bounds) - 1

    def _count_for(self, sizes: Sizes) -> int:
        if (sizes.batch_size, sizes.micro_batch_size) != (None, None):
            raise ToolkitError(
                "With batches=, each list of indices is a micro-batch, so there is no batch_size or micro_batch_size. "
                "Set micro_batches to the number of lists that make one batch."
            )
        whole(1).check("micro_batches", sizes.micro_batches)
        return int(sizes.micro_batches)

    def _sample_counts(self) -> list[int]:
        return [len(samples) for _, samples in self.requests if isinstance(samples, list)]

    def _reseed(self) -> None:
        self._draw(0)

    def _advance(self) -> list[Request]:
        requests: list[Request] = []
        while len(requests) < self._count:
            if self._served == self._length:
                self._draw(self._epoch + 1)
            end = min(self._length, self._served + self._count - len(requests))
            requests += self._between(self._served, end, self.position)
            self.position += int(self._bounds[end] - self._bounds[self._served])
            self._served = end
        return requests

    def _coming(self) -> Iterator[list[Request]]:
        """Only this epoch's are known. The next one's draw ends the workers."""
        epoch_began = self.position - int(self._bounds[self._served])
        return (
            self._between(first, first + self._count, epoch_began + int(self._bounds[first]))
            for first in range(self._served, self._length - self._count + 1, self._count)
        )

    def _between(self, first: int, end: int, position: int) -> list[Request]:
        bounds = self._bounds[first : end + 1].tolist()
        return [(position + low - bounds[0], self._indices[low:high].tolist()) for low, high in pairwise(bounds)]

    def _draw(self, epoch: int) -> str:
        """Begin that epoch. Returns a hash of its lists."""
        context, batches = self._context, self._batches
        self.close()
        context.streams.seed("batches", self._name, epoch)
        for each in (batches, getattr(batches, "sampler", None)):  # torch's BatchSampler does not pass it on
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(epoch)
        lists = list(self._checked(batches if isinstance(batches, Iterable) else batches(epoch)))
        if not lists:
            raise ToolkitError(f"batches= gave no list of indices in its epoch {epoch + 1}. Check its filters.")
        indices = np.concatenate(lists, dtype=np.int64)
        if len(outside := indices[(indices < 0) | (indices >= self.size)]):
            raise ToolkitError(
                f"batches= gave the index {outside[0]}, but the data set's run from 0 to {self.size - 1}."
            )
        self._epoch, self._served, self._indices = epoch, 0, indices
        self._bounds = np.cumsum([0, *map(len, lists)])
        own = hashlib.sha256(self._bounds.tobytes() + indices.tobytes()).hexdigest()
        if any(each != own for each in context.world.gather("an epoch's batches", own)):
            raise ToolkitError(
                "batches= gave the ranks different lists, so the result would depend on their number. Do not split "
                "them by rank, or seed them from the clock: the loader shares them out."
            )
        return own

    def _checked(self, lists: Iterable[Any]) -> Iterator[np.ndarray]:
        room = max(_MOST_INDICES, _MOST_VISITS * self.size)
        for each in lists:
            indices = np.asarray(each)
            if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
                raise ToolkitError(
                    f"batches= gave {each!r:.60}, but each item must be a list of one or more whole numbers. To cut a "
                    "plain sampler into such lists, pass it through torch's BatchSampler."
                )
            if (room := room - len(indices)) < 0:
                raise ToolkitError("batches= seems to have no end. Have it end after one epoch: it is then run again.")
            self._context.events.alive()
            yield indices
