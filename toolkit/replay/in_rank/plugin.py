"""What a replay adds to a run: it stops at the end of its window or at a difference, and may trace a step."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from toolkit.core.loop import Loop
from toolkit.core.plugins import Plugin
from toolkit.protocol.job import Job, Replay
from toolkit.record.logged import replay_mismatch
from toolkit.record.metrics import Row, is_followed_by_a_loop, rows_from
from toolkit.replay.in_rank.synthetic_clock import show_synthetic_clock
from toolkit.replay.in_rank.tracing import Tracer


class Replaying(Plugin):
    def __init__(self, job: Job, replay: Replay, rank: int) -> None:
        self._job, self._replay, self._rank = job, replay, rank
        self._tracer = Tracer(job, rank) if replay.traced else None

    def installed(self) -> AbstractContextManager[None]:
        """Around the experiment, from its import on."""
        if self._replay.clock_origin is not None:
            show_synthetic_clock(self._job, self._replay.clock_origin)
        return self._tracer.installed() if self._tracer else nullcontext()

    def set_up_ended(self) -> None:
        self._trace(None)

    def loop_began(self, loop: Loop) -> None:
        self._loop, self._stop = loop, loop.stop
        self._recorded = rows_from(Path(self._replay.rows), loop.step + 1)

    def next_loop_began(self, loop: Loop) -> None:
        self._stop.is_requested |= loop.step == self._replay.until_step

    def step_began(self, step: int) -> None:
        self._trace(f"step {step}" if step == self._replay.until_step else None)

    def step_ended(self, row: Row, left_early: bool) -> None:
        self._trace(None)
        departs = self._rank == 0 and replay_mismatch(next(self._recorded, {}), row, self._replay.is_bitwise)
        if departs or (row["step"] == self._replay.until_step and not self._ends_a_loop(row["step"], left_early)):
            self._stop.is_requested = True

    def _ends_a_loop(self, step: int, left_early: bool) -> bool:
        """The code between two loops logs in that step's row too, so the replay stops only at the next loop."""
        return (left_early or step == self._loop.total) and is_followed_by_a_loop(Path(self._replay.rows), step)

    def _trace(self, phase: str | None) -> None:
        if self._tracer:
            self._tracer.switch(phase)
