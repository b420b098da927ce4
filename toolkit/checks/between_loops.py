"""A resume runs the code between two loops again, and that must come to what it came to at first."""

from typing import Any

from toolkit.checks.clocks import Clocks
from toolkit.core.checkpoint.state import RunState
from toolkit.core.context import Context
from toolkit.core.loop import Loop
from toolkit.core.plugins import Plugin
from toolkit.errors import ToolkitError
from toolkit.record.logged import describe_change, differing_values
from toolkit.record.metrics import Row
from toolkit.record.timings import measures_the_machine

_NOTE, _WEIGHTS = "between_loops", "fingerprint"


class BetweenLoopsCheck(Plugin):
    """Checkpoints note the numbers that this code logged, and the weights that it left."""

    def __init__(self, context: Context, state: RunState, clocks: Clocks) -> None:
        self._context, self._state, self._clocks = context, state, clocks
        self._after_each_loop: list[Row] = state.notes.setdefault(_NOTE, [])

    def loop_ended(self) -> None:
        self._after_each_loop.append({})

    def logged(self, given: dict[str, Any], values: Row) -> None:
        if self._after_each_loop and self._context.step is None:
            numbers = {name: each for name, each in values.items() if isinstance(each, int | float)}
            self._after_each_loop[-1] |= {name: numbers[name] for name in numbers if not measures_the_machine(name)}

    def leaving_weights(self) -> None:
        if _WEIGHTS not in self._after_each_loop[-1]:
            self._after_each_loop[-1][_WEIGHTS] = self._state.fingerprint()

    def loop_began(self, loop: Loop) -> None:
        job = self._context.job
        if self._context.world.rank or job.changed or job.extended or job.moved:
            return
        pairs = zip(self._state.restored_notes.get(_NOTE, []), self._after_each_loop, strict=False)
        for number, (then, now) in enumerate(pairs, 1):
            # Once a clock has been read, any number may be a timing.
            for name in (
                each for each in differing_values(then, now) if each == _WEIGHTS or not self._clocks.were_read
            ):
                self._refuse(f"the code after loop {number} came to another result: {describe_change(name, then, now)}")
                return

    def _refuse(self, finding: str) -> None:
        if not self._context.job.allow_changes:
            raise ToolkitError(
                f"In the resume, {finding}. Look for a file that it reads and that a later loop has rewritten. Give "
                "each loop's file its own name, or use run.load_best, and train anew. To go on without the guarantee, "
                "resume with --allow-changes."
            )
        self._context.accept_change(finding)
