"""Within the loop a stop signal waits for the step's end. Outside it there is nothing to save."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from toolkit.protocol.events import STOP_SIGNALS


class Interrupted(BaseException):
    """The run was asked to stop, and has saved. Not an Exception, so that an experiment's handlers let it pass."""


@contextmanager
def deferring_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """A signal that is ignored, or that the experiment handles itself, is left as it is."""
    deferred = [each for each in STOP_SIGNALS if signal.getsignal(each) == signal.SIG_DFL]

    def stop_deferring() -> None:
        for number in deferred:
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)

    for number in deferred:
        signal.signal(number, handler)
        signal.siginterrupt(number, False)  # or an `open` that waits for the watch on inputs could fail with EINTR
    # A forked child must die of SIGTERM, even one that comes at once, or a pool could never end its workers.
    os.register_at_fork(after_in_child=stop_deferring)
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, deferred),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, deferred),
        after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, deferred),
    )
    try:
        yield
    finally:
        stop_deferring()
