"""Time another process's silence, without blaming it for the time in which we stood still ourselves."""

import time

_LONGEST_GAP_SECONDS = 1.0


class Silence:
    """For a loop that looks several times a second. A longer gap means a suspended job or a stalled disk."""

    def __init__(self) -> None:
        self._sign: object = None
        self._looked, self._seconds = time.monotonic(), 0.0

    def seconds(self, sign_of_life: object) -> float:
        """For how long we have seen `sign_of_life` stay the same."""
        now = time.monotonic()
        gap = min(now - self._looked, _LONGEST_GAP_SECONDS)
        self._seconds = self._seconds + gap if sign_of_life == self._sign else 0.0
        self._sign, self._looked = sign_of_life, now
        return self._seconds
