"""What `run.steps` returns."""

import weakref
from collections.abc import Callable, Generator, Iterator


class Steps:
    """It does not hold its iterator, so a `break` closes that at once, even while a progress bar holds this."""

    def __init__(self, begin: Callable[[], Generator[int, None, None]], total: int) -> None:
        self._begin, self._total = begin, total
        self._iterator: weakref.ref[Generator[int, None, None]] | None = None
        self._held: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        # A wrapper may make one and drop it unused. Once one has ended, the next is a new loop.
        iterator = (self._iterator and self._iterator()) or self._begin()
        self._iterator = weakref.ref(iterator)
        return iterator

    def __next__(self) -> int:
        self._held = iter(self)
        return next(self._held)

    def __len__(self) -> int:
        return self._total
