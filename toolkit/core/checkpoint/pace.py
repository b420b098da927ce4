"""When the clock asks for a checkpoint: `checkpoint.minutes`."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Literal

SHORTEST_SECONDS, LONGEST_SECONDS = 60, 900
_SHARE_FOR_SAVES = 0.01


class Pace:
    """Under `auto`, interim checkpoints come between those of every 15 minutes, as often as their cost allows."""

    def __init__(self, minutes: float | Literal["auto"] | None, clock: Callable[[], float] = monotonic) -> None:
        self._clock, self._has_interims = clock, minutes == "auto"
        self._period = LONGEST_SECONDS if minutes == "auto" else 60 * (minutes or math.inf)
        self._last_save = self._last_regular_save = clock()
        self._cost, self._is_writing = 0.0, False

    def regular_is_due(self) -> bool:
        return self._clock() - self._last_regular_save > self._period

    def interim_is_due(self) -> bool:
        """Never during a write, for which the loop would have to wait."""
        interval = max(SHORTEST_SECONDS, self._cost / _SHARE_FOR_SAVES)
        return self._has_interims and not self._is_writing and self._clock() - self._last_save > interval

    def save_began(self, is_interim: bool) -> None:
        self._last_save, self._is_writing = self._clock(), True
        if not is_interim:
            self._last_regular_save = self._last_save

    def loop_went_on(self) -> None:
        self._cost = self._clock() - self._last_save

    def write_ended(self, seconds_taken_from_the_loop: float) -> None:
        self._cost += seconds_taken_from_the_loop
        self._is_writing = False
