"""A portable run notes each step's batches and learning rates, so that another machine can compare its own."""

from typing import Any

import xxhash

from toolkit.core.checkpoint.state import RunState
from toolkit.core.context import Context
from toolkit.core.loop import Loop
from toolkit.core.plugins import Hook, Plugin
from toolkit.core.update.learner import Learner
from toolkit.core.variables.digest import digest
from toolkit.core.work import UPDATE, Work
from toolkit.launcher.folder_watch import FolderWatch
from toolkit.record.batches import BATCHES, RATES
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import MetricsWriter, Row

# What schedules move. A group's other keys come and go with torch's versions.
_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")
# Text may be a path, which differs between machines.
_TEXT = (str, bytes)


class BatchLog(Plugin):
    def __init__(self, context: Context, state: RunState) -> None:
        self._context, self._state = context, state
        self._writer: MetricsWriter | None = None
        self._batches: list[list[int]] = []
        self._rates: list[list[Any]] = []

    def loop_began(self, loop: Loop) -> None:
        job = self._context.job
        if self._context.world.rank == 0:
            self._folder = RunFolder.pinned(FolderWatch.in_rank(job).anchor)
            self._writer = MetricsWriter(self._folder.batches, {"step": loop.step} if job.checkpoint else None)

    def step_began(self, step: int) -> None:
        self._batches, self._rates = [], []

    def working(self, work: Work) -> Hook | None:
        return self._note(work) if work.call == UPDATE and self._context.step is not None else None

    def step_ended(self, row: Row, left_early: bool) -> None:
        if self._writer and (hashes := self.of_this_step()):
            self._writer.write({"step": row["step"], **hashes})

    def of_this_step(self) -> Row:
        """Empty if it has had no update. The next rates count too: a resume's first ones come from its checkpoint."""
        if not self._batches:
            return {}
        following = list(map(_rates_of, self._state.learners.values()))
        return {BATCHES: _hash(self._batches), RATES: _hash(self._rates + following)}

    def _note(self, work: Work) -> Hook:
        own_code = self._context.own_code
        by_rank = yield {index: digest(work.item(index), own_code, _TEXT, anywhere=True) for index in work.own}
        self._batches.append([each for _, each in sorted(pair for own in by_rank for pair in own.items())])
        self._rates.append(_rates_of(self._state.learners[work.site]))


def _rates_of(learner: Learner) -> list[Any]:
    return [_numbers(group.get(key)) for group in learner.optimizer.param_groups for key in _SCHEDULED]


def _numbers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_numbers, value))
    return float(value) if hasattr(value, "__float__") else None


def _hash(values: list[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
