"""How a recorded run came about: where it was resumed, extended or changed, and on how many ranks."""

from datetime import datetime
from itertools import pairwise

from toolkit.config.keys import Config
from toolkit.record.folder import FAILED, FINISHED, Attempt, Manifest, RunFolder
from toolkit.record.inheritance import branch_step
from toolkit.record.metrics import LOOP, last_step, rows_from


class History:
    def __init__(self, original: RunFolder, manifest: Manifest) -> None:
        attempts, config = manifest.attempts, original.read_config()
        self.last_step = last_step(original.metrics)
        self.has_several_loops = any(LOOP in row for row in rows_from(original.metrics, self.last_step))
        # A branch's earlier steps are its parent's.
        self.first_step = branch_step(manifest) or 0
        self.finished, self.failed = (attempts[-1].status == each for each in (FINISHED, FAILED))
        # Steps up to this one ran with other settings, code or data than the record holds now.
        self.changed_at = 0
        # By the step that each began at: the attempts that the record's rows come from, and their `steps` or `epochs`.
        self._attempts: dict[int, tuple[Attempt, Config]] = {}
        lengths = {key: config[key] for attempt in attempts for key in attempt.extended}
        for attempt in reversed(attempts):
            # An attempt counts only if no later one went back to before its start.
            if all(attempt.from_step < step for step in self._attempts):
                self._attempts[attempt.from_step] = attempt, lengths
            if attempt.changes:
                self.changed_at = max(self.changed_at, min(self._attempts))
            lengths = lengths | {key: old for key, (old, _) in attempt.extended.items()}
        self._first_lengths = lengths
        # By the step that each began at, the numbers of those attempts that have left a row or the result.
        self.makers = {
            each.from_step: number
            for number, each in enumerate(attempts, 1)
            if self._attempts.get(each.from_step, [None])[0] is each
            and (each.from_step < self.last_step or each.status == FINISHED)
        }
        self.resumes = sorted(step for step in self._attempts if step > self.first_step)
        self.extensions = [step for step in self.resumes if self.lengths_after(step) != self.lengths_after(step - 1)]
        # The steps at which the run had finished, evaluation and all, before it was extended.
        self.earlier_ends = {
            later.from_step
            for earlier, later in pairwise(attempts)
            if earlier.status == FINISHED and later.extended.get("steps", [later.from_step])[0] == later.from_step
        }.intersection(self.extensions)

    def lengths_after(self, step: int) -> Config:
        return self._attempt_after(step)[1] if step >= self.first_step else self._first_lengths

    def nproc_after(self, step: int) -> int:
        return self._attempt_after(step)[0].nproc

    def rank_counts(self, first: int, last: int) -> set[int]:
        return {self.nproc_after(step) for step in (first, *self.resumes) if step == first or first < step < last}

    def steps_within(self, seconds: float) -> int:
        """At the pace of the slowest attempt, start-up included; 0 if no attempt's end is known."""
        paces = []
        for first, last in pairwise([self.first_step, *self.resumes, self.last_step]):
            attempt = self._attempt_after(first)[0]
            if attempt.ended and last > first:
                took = datetime.fromisoformat(attempt.ended) - datetime.fromisoformat(attempt.started)
                paces.append((last - first) / max(1, took.total_seconds()))
        return int(seconds * min(paces, default=0))

    def _attempt_after(self, step: int) -> tuple[Attempt, Config]:
        return self._attempts[max(each for each in self._attempts if each <= max(step, self.first_step))]
