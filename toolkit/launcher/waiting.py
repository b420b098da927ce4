"""Say what a long wait is for."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

FIRST_NOTICE_SECONDS = 10.0


@contextmanager
def waiting(who_waits_for_what: str, advice: str = "") -> Iterator[None]:
    """From a thread, since the block may sit in a library's call. The pauses between the notices grow."""
    began, done = time.monotonic(), threading.Event()

    def tell() -> None:
        pause = FIRST_NOTICE_SECONDS
        while not done.wait(pause):
            line = f"{who_waits_for_what} ({time.monotonic() - began:.0f} s so far). {advice}"
            with suppress(OSError):
                sys.stderr.write(line.rstrip() + "\n")
            pause *= 3

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        done.set()
