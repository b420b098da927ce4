"""How a loop ends before its last step: at a step's end, by a stop signal or `max_minutes`, or by `break`."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic

from toolkit.core.checkpoint.state import RunState
from toolkit.core.checksum import checksum
from toolkit.core.context import Context
from toolkit.errors import ToolkitError
from toolkit.protocol.events import STOP_SIGNALS


class Interrupted(BaseException):
    """The run was asked to stop, and has saved. Not an Exception, so that an experiment's handlers let it pass."""


class Stop:
    """Outside the loop there is nothing to save, so a signal acts as usual there."""

    def __init__(self, context: Context) -> None:
        self._context, self._deadline = context, None if context.world.rank else context.job.deadline
        self.has_deadline, self.is_requested = self._deadline is not None, False
        # The stop's checkpoint is on the disk, and nothing of any further step is kept.
        self.has_saved = False

    def heed_the_deadline(self) -> None:
        """At the end of a step. So each attempt takes one, however long its set-up was."""
        if self._deadline is not None and monotonic() > self._deadline:
            self._deadline, self.is_requested = None, True
            self._context.notify(f"Saving and stopping, since max_minutes={self._context.keys.max_minutes} are over.")

    def deferring_signals(self) -> AbstractContextManager[None]:
        return _deferring(lambda *_: setattr(self, "is_requested", True))

    def pass_on_signal(self) -> None:
        """One that came during the last save, since the evaluation may be long."""
        if self.is_requested:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def _deferring(handler: Callable[[int, object], None]) -> Iterator[None]:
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


class OpenLoop:
    """A loop whose end went unseen is saved when the experiment returns, unless its weights have changed since."""

    def __init__(self, context: Context, state: RunState) -> None:
        self._context, self._state = context, state
        self._weights: int | None = None

    def begin(self) -> None:
        """If the experiment holds an iterator, that may be the loop's own, which a `break` then leaves open."""
        self._weights = None
        if self._state.variables.hold_an_iterator():
            for learner in self._state.learners.values():
                learner.after_update = self.note_weights

    def end(self) -> None:
        for learner in self._state.learners.values():
            learner.after_update = None

    def note_weights(self) -> None:
        self._weights = self._checksum()

    def refuse_changed_weights(self, step: int) -> None:
        if self._weights not in (None, self._checksum()):
            raise ToolkitError(
                f"The loop was left in step {step} with its iterator still open, and the weights changed afterwards. "
                "They were not saved. Loop over run.steps itself or a progress bar of it, and leave with `break`; "
                "do not keep enumerate, zip or iter of it in a variable."
            )

    def _checksum(self) -> int:
        """It asks nothing of the other ranks, which after an exception are elsewhere or gone."""
        weights = (each for learner in self._state.learners.values() for each in learner.model.parameters())
        sharder = self._context.sharder
        return checksum(sharder.own_parts() if sharder else weights)
