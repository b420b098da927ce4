"""Micro-batches from a data set that can only be iterated.

Such a data set cannot be entered in the middle, so every rank reads all of it and keeps its own micro-batches.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import default_collate

from toolkit.core.context import Context
from toolkit.core.data.loader import Collate, Loader, Sizes, one_thread
from toolkit.core.hazards.alone import with_variables
from toolkit.core.tensors import value_digest
from toolkit.errors import ToolkitError
from toolkit.protocol.job import TRAIN

_END = object()
_BATCHES_BETWEEN_ANCHORS = 16
_SAMPLES_COMPARED = 8
# A library such as WebDataset reads these variables, and would split the stream or refuse to read it.
_ALONE = {"RANK": "0", "WORLD_SIZE": "1"}


class StreamLoader(Loader):
    """When the data set ends it is iterated again, after `set_epoch` if it has that.

    A resume hands it its `state_dict` if it has one, and otherwise reads the present epoch up to where the run was.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        dataset: Iterable[Any],
        sizes: Sizes,
        collate: Collate | None,
    ) -> None:
        super().__init__(context, name, sizes)
        if isinstance(dataset, Iterator):
            raise ToolkitError(
                f"run.loader got {type(dataset).__name__}, which can be read only once. Pass an object whose "
                "__iter__ starts from the beginning."
            )
        self.stream: Any = dataset
        self._collate = collate or default_collate
        # The experiment's function may keep state, such as a generator, which must be the same on every rank.
        self._collates_all = context.removes_hazards and self._collate is not default_collate
        self._is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._epoch = self._offset = self._to_skip = 0
        self._samples: Iterator[Any] | None = None
        # A plug-in may set this, to see the samples of the next micro-batch before they are collated.
        self.on_next_samples: Callable[[list[Any]], None] | None = None
        self._first_state = self._anchor = self.state_dict()
        # The batches since the anchor and since the beginning, and a digest of the last one's end.
        self._since = self._batches = 0
        self._last: object = None
        # By the number of batches before it, each change of the count and the size of the micro-batches.
        self._shapes: dict[int, tuple[int, int]] = {}

    @property
    def epoch(self) -> float:
        """How many epochs have been completed."""
        return self._epoch

    def steps_for(self, epochs: float) -> int:
        raise ToolkitError("A stream's length is not known, so epochs cannot be turned into steps. Set steps.")

    def state_dict(self) -> dict[str, Any]:
        own = copy.deepcopy(self.stream.state_dict()) if self._is_stateful else None
        return {"epoch": self._epoch, "offset": self._offset + self._to_skip, "dataset": own}

    def load_state_dict(self, state: dict[str, Any], notes: Any) -> None:
        """A data set's own state may leave something out, such as a shuffle buffer. So it is put to the test.

        From an earlier state, the stream must come to the batch that it gave last. If it does not, it is read again
        from its very beginning.
        """
        self._shapes = notes.get("shapes", {}) if notes else {}
        if notes and self._context.job.mode == TRAIN and not self._context.job.changed:
            for start, batches in ((notes["anchor"], notes["since"]), (self._first_state, notes["batches"])):
                self._go_to(start)
                self._anchor, self._since, self._batches = start, 0, notes["batches"] - batches
                with self._context.streams.aside():
                    shape = self._shape_at(self._batches)
                    for _ in range(batches):
                        list(self._next_batch(*(shape := self._shapes.get(self._batches, shape))))
                if value_digest([self._last, self.state_dict()]) == notes["digest"]:
                    return
                self._context.notify("A stream's state_dict does not bring it back to its place, so it is read again.")
        self._go_to(state)
        self._anchor, self._since, self._batches = state, 0, notes["batches"] if notes else 0

    def notes(self) -> Any:
        if not (self._is_stateful and self._since):
            return None
        digest = value_digest([self._last, self.state_dict()])
        counts = {"since": self._since, "batches": self._batches, "shapes": self._shapes}
        return {"anchor": self._anchor, **counts, "digest": digest}

    def is_as_in(self, state: dict[str, Any]) -> bool:
        return "offset" in state and self._is_stateful == (state["dataset"] is not None)

    def sources(self) -> dict[str, Any]:
        return {"dataset": self.stream, "collate": self._collate}

    def _reseed(self) -> None:
        """It begins again, since a resume could not repeat an epoch that was read under two seeds."""
        if self._samples is not None:
            self._go_to(self._first_state)
            self._anchor, self._since, self._batches, self._shapes = self._first_state, 0, 0, {}

    def _go_to(self, state: dict[str, Any]) -> None:
        self._seed = self._context.streams.root
        self._epoch, self._samples = state["epoch"], None
        self._offset, self._to_skip = (state["offset"], 0) if self._is_stateful else (0, state["offset"])
        if self._is_stateful:
            self.stream.load_state_dict(copy.deepcopy(state["dataset"]))

    def _load(self) -> list[Any]:
        loaded, shape = [], (self._count, self.micro_batch_size)
        if self._is_stateful and shape != next(reversed(self._shapes.values()), None):
            # A checkpoint of format 2 has no shapes, and all its batches had this one.
            self._shapes[self._batches if self._shapes else 0] = shape
        for index, samples in enumerate(self._next_batch(*shape)):
            if self.on_next_samples:
                see, self.on_next_samples = self.on_next_samples, None
                see(samples)
            if index in self._own:
                loaded.append(self._collate(samples))
            elif self._collates_all:
                self._collate(samples)
        return loaded

    def _shape_at(self, batches: int) -> tuple[int, int]:
        earlier = (shape for start, shape in reversed(self._shapes.items()) if start <= batches)
        return next(earlier, (self._count, self.micro_batch_size))

    def _next_batch(self, count: int, size: int) -> Iterator[list[Any]]:
        """The samples of each micro-batch."""
        if self._is_stateful and self._since == _BATCHES_BETWEEN_ANCHORS:
            self._anchor, self._since = self.state_dict(), 0
        with one_thread(), with_variables(_ALONE):
            for _ in range(self._to_skip):
                self._next_sample()
                self._context.events.alive()
            self._to_skip = 0
            for index in range(count):
                samples = [self._next_sample() for _ in range(size)]
                if self._is_stateful and index == count - 1:
                    self._last = value_digest(samples[-_SAMPLES_COMPARED:])
                yield samples
        self._since += 1
        self._batches += 1

    def _next_sample(self) -> Any:
        while True:
            if self._samples is None:
                self._context.streams.seed("stream", self._name, self._epoch)
                if hasattr(self.stream, "set_epoch"):
                    self.stream.set_epoch(self._epoch)
                self._samples = iter(self.stream)
            self._context.streams.seed("stream", self._name, self._epoch, self._offset)
            if (sample := next(self._samples, _END)) is not _END:
                self._offset += 1
                return sample
            if not self._offset:
                raise ToolkitError(
                    f"The stream gave no sample in its epoch {self._epoch + 1}. Check its path and filters."
                )
            self._epoch, self._offset, self._samples = self._epoch + 1, 0, None
