"""Tell a loop that was left by `break` or `return` from one that an exception tore down."""

import dis
import inspect
from types import FrameType

from toolkit.core.checkpoint.state import RunState
from toolkit.core.checksum import checksum
from toolkit.core.context import Context
from toolkit.errors import ToolkitError


class OpenLoop:
    """A loop whose end went unseen is saved when the experiment returns, unless its weights have changed since."""

    def __init__(self, context: Context, state: RunState) -> None:
        self._context, self._state = context, state
        self._weights: int | None = None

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


def is_leaving_in_order(frame: FrameType | None) -> bool:
    """`frame` is the caller of a generator that is being closed, which gets the same GeneratorExit either way.

    `break` and `return` drop the loop's iterator with an instruction that cannot raise. Generators in between,
    such as tqdm's, are being closed too.
    """
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
