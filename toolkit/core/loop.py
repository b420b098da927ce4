"""The steps of a run: restore, seed each step, end it on all ranks together, save, and stop when asked."""

import os
import signal
import sys
from collections.abc import Callable, Generator
from pathlib import Path

from toolkit.checks.agreement import Wishes, agree, refuse_unequal_data
from toolkit.checks.overtime import Overtime, exit_as_interrupted
from toolkit.checks.schedule import is_surveyed
from toolkit.checks.seam import Seam
from toolkit.config.guarantee import RECORDED, guarantee_of
from toolkit.core.checkpoint.best import load_best
from toolkit.core.checkpoint.restore import Restore
from toolkit.core.checkpoint.state import Progress, RunState
from toolkit.core.context import Context
from toolkit.core.data.indexed import IndexedLoader
from toolkit.core.leaving import OpenLoop, is_leaving_in_order
from toolkit.core.meter import Meter
from toolkit.core.recorder import Recorder
from toolkit.core.signals import Interrupted, deferring_stop_signals
from toolkit.errors import ToolkitError, abbreviate
from toolkit.parallel.backends import backend_of
from toolkit.protocol.job import DEBUG_STEPS, TRAIN
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.metrics import Row
from toolkit.system.host_memory import tune_for_set_up, tune_for_steps

BEFORE, DURING, AFTER = "before", "during", "after"


class Clock:
    def __init__(self, context: Context, state: RunState, record_data: Callable[[], None]) -> None:
        self._context, self._state, self._record_data = context, state, record_data
        self._training = context.job.mode == TRAIN
        self.phase, self.step = BEFORE, 0
        self._total = self._steps_taken = 0
        # What has been logged and is not yet in a row of the record.
        self._logged: Row = {}
        self._pictures: dict[str, bytes] = {}
        self._meter = Meter(context.world.device, state.loaders)
        self._step_is_open = False
        self._has_checkpoint = context.job.checkpoint is not None
        self._saved_step: int | None = None
        self._lacks_variables = False
        self._until = context.job.replay.until_step if context.job.replay else None
        self._stop_requested = False
        self._deferred_error: Exception | None = None
        self._recorder: Recorder | None = None
        self._seam: Seam | None = None
        self._overtime: Overtime | None = None
        self._open_loop = OpenLoop(context, state)
        tune_for_set_up(backend_of(context.job).gathers_in_steps)

    def log(self, values: Row, pictures: dict[str, bytes]) -> None:
        self._logged |= values
        self._pictures |= pictures
        if self.phase == AFTER and not self._step_is_open:
            self._write_logged()

    def steps(self, total: int) -> Generator[int, None, None]:
        if self.phase != BEFORE:
            raise ToolkitError("A run has one run.steps loop. For phases, branch on the step within that loop.")
        job = self._context.job
        self._total = min(total, DEBUG_STEPS) if job.debug else total
        done = self._begin()
        # Only now, so that what the set-up and the restore have freed goes back to the system.
        if job.device == "cpu":
            backend = backend_of(job)
            tune_for_steps(backend.gathers_in_steps and not backend.trims_heap, self._state.modules.values())
        self._meter.start()
        try:
            with deferring_stop_signals(self._request_stop):
                for self.step in range(self.step + 1, 1 + (self.step if done else self._total)):  # noqa: B020
                    self._context.streams.seed("step", self.step)
                    self._step_is_open, self._context.step = True, self.step
                    self._context.is_last_step = self.step == self._total
                    self._steps_taken += 1
                    self._trace(f"step {self.step}" if self.step == self._until else None)
                    yield self.step
                    self._trace(None)
                    self._end_step()
                if self._recorder:
                    self._recorder.wait()
                # A signal would end a rank that went on, and with it the checkpoint that it has a share in.
                self._context.world.gather("the last save", None)
            if self._stop_requested:  # it came during the last save, and the evaluation may be long
                signal.raise_signal(signal.SIGTERM)
            self._end_training()
        except GeneratorExit:
            # Saved now, before the evaluation can change the weights. After an exception the other ranks are elsewhere.
            if is_leaving_in_order(sys._getframe().f_back):
                try:
                    self._end_step(left_early=True)
                    self._end_training()
                except ToolkitError as error:  # perhaps on this rank alone, so the evaluation must not begin
                    self._context.events.error(str(error))
                    os._exit(1)
                except Exception as error:  # Python would drop it here
                    self._deferred_error = error
            else:
                self._open_loop.note_weights()
        finally:
            self.phase, self._context.step, self._context.is_last_step = AFTER, None, False
            self._context.after_update = lambda: None
            self._context.streams.seed(AFTER)

    def load_best(self) -> int:
        if self.phase != AFTER:
            raise ToolkitError("run.load_best came before the end of run.steps. Call it after the loop.")
        return load_best(self._context, self._state, self._recorder, self.step)

    def finish(self, result: object) -> None:
        """The experiment has returned `result`."""
        if self._deferred_error:
            raise self._deferred_error
        if self.phase == BEFORE and not self._training:
            raise ToolkitError(
                f"toolkit {self._context.job.mode} restores at run.steps, which the experiment never reached."
            )
        if self.phase == BEFORE:
            self._begin(restore=False)
        if self._step_is_open:
            self._open_loop.refuse_changed_weights(self.step)
            self._end_step(left_early=True)
        elif self._training and self._state and not self._has_checkpoint:
            self._logged.setdefault("fingerprint", self._state.fingerprint())
            self._write_logged()
            self._save()
        numbers = self._context.rank_numbers
        returned = {
            f"result.{name}": each for name, each in (result if isinstance(result, dict) else {"": result}).items()
        }
        numbers.note_logged(returned, returned)
        logged = self._context.world.gather("the evaluation's end", numbers.take_logged())
        if not self._context.keys.per_rank:
            numbers.refuse_unequal(logged)
        self._record_data()
        if self._recorder:
            self._recorder.finish(result)
        if self._seam:
            self._seam.close()
        self._context.world.gather("the end of the experiment", None)

    def abandon(self) -> None:
        """The experiment has failed. A checkpoint that is on its way to the disk is still worth having."""
        if self._overtime:  # the stop may have caused it; if not, the resume will meet it again
            raise Interrupted
        if self._recorder:
            self._recorder.wait()
        self._state.wait_for_rank_zero()

    def _begin(self, restore: bool = True) -> bool:
        """Returns whether no step is left to run."""
        context, job, done = self._context, self._context.job, not self._training
        self.phase = DURING
        self._trace(None)
        context.take_own_seed("the start of run.steps")
        self._record_data()
        with context.events.patient():
            self._state.end_set_up()
        if self._state.variables.hold_an_iterator():
            context.after_update = self._open_loop.note_weights
        if job.checkpoint is not None and restore:
            with context.events.patient():
                (restoring := Restore(context, self._state, Path(job.checkpoint))).apply(self._total)
            progress = restoring.progress
            # What the set-up logged is in the record already.
            self._logged, self._pictures = {}, {}
            self.step, done = progress.step, done or progress.left_early
            self._saved_step = self.step
            self._lacks_variables = (
                self._proves_resumes and not Checkpoint.in_folder(Path(job.checkpoint)).has_variables
            )
        loaders = [loader.state_dict() for loader in self._state.loaders if isinstance(loader, IndexedLoader)]
        refuse_unequal_data(context, "the start of run.steps", loaders)
        agree(context, "the start of run.steps", self._state.fingerprint(), Wishes())
        if context.world.rank == 0:
            if self._proves_resumes:
                self._seam = Seam(context, None if job.checkpoint is None else self.step, self._state.variables.digests)
            self._recorder = Recorder(job, context.events)
        self._write_logged()
        if context.loop_reads:
            context.loop_reads.skip()
        return done

    def _end_step(self, left_early: bool = False) -> None:
        self._step_is_open = False
        fingerprint = self._state.fingerprint()
        row, self._logged = (
            {"step": self.step, **self._logged} | ({"fingerprint": fingerprint} if fingerprint else {}),
            {},
        )
        pictures, self._pictures = self._pictures, {}
        if self._overtime:
            self._end_step_after_the_stop(self._overtime, row, left_early)
            return
        if self._seam:
            self._seam.compare(row, left_early)
            if self._saved_step == self.step - 1:
                self._seam.add(row, follows_a_stop=False)
        if self._recorder and (reads := self._context.loop_reads) and (paths := reads.take()):
            self._state.variables.note_first_use(paths)
        if is_surveyed(self._steps_taken):
            self._state.check(self.step)
        due = self._recorder is not None and self._recorder.checkpoint_is_due(row)
        if self.step == self._until or (self._recorder and self._recorder.departs_from_the_replayed(row)):
            self._stop_requested = True
        usage = self._meter.own_usage(is_last=left_early or self.step == self._total)
        wishes = Wishes(due, self._stop_requested)
        due, stop, usages = agree(self._context, f"the end of step {self.step}", fingerprint, wishes, usage)
        if self._recorder:
            self._recorder.end_step(row, pictures, self._total, self._meter.so_far(self._steps_taken, usages))
        if due or stop or left_early or self.step == self._total:
            self._save(left_early)
        if stop and not left_early:
            if self._recorder:
                self._recorder.wait()
            self._context.world.gather("the save before a stop", None)
            if not self._proves_resumes or self.step == self._total:
                raise Interrupted
            self._overtime = Overtime(self._context.job, self.step)

    def _end_step_after_the_stop(self, overtime: Overtime, row: Row, left_early: bool) -> None:
        if self._seam:
            self._seam.add(row, follows_a_stop=True)
        is_over = left_early or self.step == self._total or overtime.is_over(self.step)
        if agree(self._context, f"the end of step {self.step}", row.get("fingerprint"), Wishes(stop=is_over)).stop:
            if left_early:  # Python would drop the exception, and the evaluation would run
                exit_as_interrupted()
            overtime.end()

    @property
    def is_after_a_stop(self) -> bool:
        return self._overtime is not None

    @property
    def _proves_resumes(self) -> bool:
        job = self._context.job
        return self._training and not (job.replay or job.debug) and guarantee_of(job.keys) != RECORDED

    def _save(self, left_early: bool = False) -> None:
        if self._recorder:
            self._recorder.wait()  # so that only one copy of the state is held at a time
        self._record_data()
        if self._lacks_variables and (names := self._state.variables.names(self.step)):
            self._lacks_variables = False
            change = f"a checkpoint of 0.1.0 holds none of the loop's variables, so {abbreviate(names)} began afresh"
            self._context.events.change(change)
            self._context.notify(f"The run's guarantee is now '{RECORDED}': {change}.")
        captured = self._state.capture(Progress(self.step, self._total, left_early))
        self._has_checkpoint, self._saved_step = True, self.step
        if self._recorder and captured:
            self._recorder.save(captured)

    def _request_stop(self, number: int, frame: object) -> None:
        self._stop_requested = True

    def _end_training(self) -> None:
        for learner in self._state.learners.values():
            learner.backend.end_training()
        if self._context.sharder:
            self._context.sharder.is_training = False

    def _trace(self, phase: str | None) -> None:
        if self._context.tracer:
            self._context.tracer.switch(phase)

    def _write_logged(self) -> None:
        if self._recorder and (self._logged or self._pictures):
            self._recorder.write_row({"step": self.step, **self._logged}, self._pictures)
        self._logged, self._pictures = {}, {}
