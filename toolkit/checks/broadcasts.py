"""A value of `run.broadcast` may follow the clock, which nothing can repeat. So the record keeps it for all repeats."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from toolkit.checks.clocks import Clocks
from toolkit.config.secrets.hiding import Secrets, reveal
from toolkit.core.context import Context
from toolkit.core.plugins import Plugin
from toolkit.launcher.folder_watch import FolderWatch
from toolkit.protocol.events import FollowsTheClock
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row, rows


class BroadcastRecord(Plugin):
    """Rank 0's. Until the experiment reads a clock, a value is kept nowhere, and a replay tests it like any other."""

    def __init__(self, context: Context, clocks: Clocks) -> None:
        self._context, self._job, self._clocks = context, context.job, clocks
        self._secrets = Secrets.named_by(context.job.config)
        self._folder = RunFolder.pinned(FolderWatch.in_rank(self._job).anchor)
        self._path = self._folder.broadcasts
        self._has_told = False
        self._kept = _by_call(self._keep_what_still_holds())

    def broadcasting(self, step: int, call: str, text: str) -> str | None:
        earlier = (self._original if self._job.replay else self._kept).get((step, call))
        if earlier is None and (self._job.replay or not self._clocks.were_read):
            return None
        if not self._has_told:
            self._has_told = True
            self._context.events.send(FollowsTheClock(self._context.own_code.here()))
        if (step, call) not in self._kept:
            # Opened each time, so that the steps after a stop end here, and leave no evidence without its value.
            with self._path.open("a") as file:
                print(json.dumps({"step": step, "call": call, "value": earlier or self._secrets.hide(text)}), file=file)
        return earlier and reveal(earlier.encode()).decode()

    @cached_property
    def _original(self) -> dict[tuple[int, str], str]:
        assert self._job.replay
        return _by_call(rows(RunFolder(Path(self._job.replay.rows).parent).broadcasts))

    def _keep_what_still_holds(self) -> list[Row]:
        """A resume repeats the steps after its checkpoint with their values, unless it is to take other steps."""
        job = self._job
        if not self._path.exists():
            return []
        last = Checkpoint.in_folder(Path(job.checkpoint)).step if job.checkpoint else -1
        repeats = job.checkpoint and not (job.changed or job.extended)
        kept = [row for row in rows(self._path) if repeats or row["step"] <= last]
        partial = self._path.with_suffix(".partial")
        partial.write_text("".join(json.dumps(row) + "\n" for row in kept))
        partial.replace(self._path)
        return kept


def _by_call(kept: Iterable[Row]) -> dict[tuple[int, str], str]:
    return {(row["step"], row["call"]): row["value"] for row in kept}
