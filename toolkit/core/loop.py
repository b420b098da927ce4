"""The steps of a run: restore, seed each step, end it on all ranks together, and save."""

import os
from collections.abc import Generator
from types import FrameType

from toolkit.core.checkpoint.restore import load_best
from toolkit.core.checkpoint.state import Progress, RunState
from toolkit.core.context import Context
from toolkit.core.loops import Loops
from toolkit.core.plugins import is_watched
from toolkit.core.recorder import Meter, NoRecorder, Recorder
from toolkit.core.stopping import Interrupted, OpenLoop, Stop
from toolkit.errors import ToolkitError
from toolkit.parallel.backends import backend_of
from toolkit.protocol.job import DEBUG_STEPS, TRAIN
from toolkit.record.metrics import LOOP, Row
from toolkit.system.bytecode import is_leaving_in_order
from toolkit.system.cpython import caller
from toolkit.system.host_memory import tune_for_set_up, tune_for_steps

BEFORE, DURING, AFTER = "before", "during", "after"


class Loop:
    def __init__(self, context: Context, state: RunState) -> None:
        self._context, self._state = context, state
        self._trains = context.job.mode == TRAIN
        self.phase, self.step, self.total = BEFORE, 0, 0
        self.stop, self.loops = Stop(context), Loops(context, state)
        # By this process: in the present loop, and in those before it.
        self._steps_taken = self._steps_before = 0
        self._has_begun = False
        self._step_is_open = False
        # What has been logged and is not yet in a row of the record.
        self._logged: Row = {}
        self._pictures: dict[str, bytes] = {}
        self._recorder: Recorder = NoRecorder()
        self._meter = Meter(context.world.device, state.loaders)
        self._has_checkpoint = context.job.checkpoint is not None
        self._open_loop = OpenLoop(context, state)
        self._deferred_error: Exception | None = None
        tune_for_set_up(backend_of(context.job).gathers_in_steps)

    def steps(self, total: int) -> Generator[int, None, None]:
        remaining = self._begin(total)
        start = self.loops.start
        try:
            with self.stop.deferring_signals():
                for step in remaining:
                    self._begin_step(step)
                    yield step - start
                    self._end_step()
                self._wait_for_checkpoint("the last save")
            self.stop.pass_on_signal()
            self._end_training()
        except GeneratorExit:
            self._leave_early(caller(0).f_back)
        finally:
            self._end()

    def _begin_step(self, step: int) -> None:
        context = self._context
        self.step = context.step = step
        context.is_last_step, self._step_is_open = step == self.total, True
        self._steps_taken += 1
        context.streams.seed("step", step)
        context.plugins.tell("step_began", step)

    def _end_step(self, left_early: bool = False) -> None:
        """The ranks save or stop if any asks for it. That takes one small collective."""
        context, is_last = self._context, left_early or self.step == self.total
        row, pictures = self._close_row()
        hooks = context.plugins.start("step_ended", is_watched(self._steps_taken) or is_last, row, left_early)
        if self.stop.has_deadline and not is_last:
            self.stop.heed_the_deadline()
        own = self._recorder.checkpoint_is_due(row), self.stop.is_requested, self._meter.usage(is_last), hooks.values
        by_rank = context.world.gather(f"{'a break in' if left_early else 'the end of'} step {self.step}", own)
        saves, stops, usages, of_plugins = zip(*by_rank, strict=True)
        hooks.resume(of_plugins)
        if self.stop.has_saved:
            return
        if self._steps_taken <= 4 or self._steps_taken.bit_count() == 1:
            self._state.refuse_what_cannot_be_saved(self.step)
        so_far = self._meter.so_far(self._steps_before + self._steps_taken, usages)
        self._recorder.end_step(row, pictures, self.total, so_far)
        if any(saves) or any(stops) or is_last:
            self._save(any(stops) or is_last, left_early)
        if any(stops) and not left_early:
            self._wait_for_checkpoint("the save before a stop")
            self.stop.has_saved = True
            if is_last or not any(context.plugins.tell("stopping")):
                raise Interrupted

    def log(self, values: Row, pictures: dict[str, bytes]) -> None:
        self._logged |= values
        self._pictures |= pictures
        if self.phase == AFTER and not self._step_is_open:
            self._write_logged()

    def load_best(self) -> int:
        if self.phase != AFTER:
            raise ToolkitError("run.load_best came before the end of run.steps. Call it after the loop.")
        with self._context.events.patient():
            if self.loops.is_skipped:
                return self.loops.load_best_again(self.step)
            if not self._trains:  # the command has restored the best, or the one that its user chose
                return self.step
            step = load_best(self._context, self._state, self._recorder.turn_to_best())
        return self.step if step is None else step

    def finish(self, result: object) -> None:
        """The experiment has returned `result`."""
        context = self._context
        if self._deferred_error:
            raise self._deferred_error
        if self.phase == BEFORE and not self._trains:
            raise ToolkitError(f"toolkit {context.job.mode} restores at run.steps, which the experiment never reached.")
        self.loops.require_the_checkpoints_loop()
        if self.phase == BEFORE:
            self._begin(0, restores=False)
        if self._step_is_open:
            self._open_loop.refuse_changed_weights(self.step)
            self._end_step(left_early=True)
        elif self._trains and self._state and not self._has_checkpoint:
            self._logged.setdefault("fingerprint", self._state.fingerprint())
            self._write_logged()
            self._save(is_end=True)
        self._recorder.wait()
        context.plugins.tell("finished", result)
        context.disks.collect()
        self._recorder.finish(result)
        context.world.gather("the end of the experiment", None)

    def abandon(self) -> None:
        """The experiment has failed. A checkpoint that is on its way to the disk is still worth having."""
        if self.stop.has_saved:  # the stop may have caused it; if not, the resume will meet it again
            raise Interrupted
        self._recorder.wait()
        self._state.wait_for_rank_zero()

    def _begin(self, total: int, restores: bool = True) -> range:
        """Returns the steps that are left."""
        context, job, loops = self._context, self._context.job, self.loops
        if self.phase == BEFORE:
            context.take_own_seed("the start of run.steps")
        else:
            self._leave_the_last_loop(total)
        self.phase, self.total = DURING, self.step + (min(total, DEBUG_STEPS) if job.debug else total)
        context.loops_begun, is_done = loops.number, not self._trains or loops.is_skipped
        # To a resume, the loops that it skips are part of the set-up.
        is_first = not self._has_begun and not (self._trains and loops.is_skipped)
        if is_first:
            context.plugins.tell("set_up_ended")
        with context.events.patient():
            self._state.end_set_up(loops.start, loops.is_restored)
            self._open_loop.begin()
            if loops.is_restored and restores:
                progress = loops.restore(self.total)
                self.step, is_done = progress.step, is_done or progress.left_early
                self._logged, self._pictures = {}, {}  # what the set-up logged is in the record already
        if is_first:
            self._begin_the_record()
        elif self._has_begun and not is_done and total:
            self._go_on_or_stop()
        # Only now, so that what the set-up and the restore have freed goes back to the system.
        if job.device == "cpu" and self._has_begun:
            backend = backend_of(job)
            tune_for_steps(backend.gathers_in_steps and not backend.trims_heap, self._state.modules.values())
        self._meter.start(is_first)
        return range(self.step + 1, 1 + (self.step if is_done else self.total))

    def _begin_the_record(self) -> None:
        context, self._has_begun = self._context, True
        context.plugins.tell("loop_began", self)
        if context.world.rank == 0:
            self._recorder = Recorder(context.job, context.events, context.world)
        self._write_logged()

    def _leave_the_last_loop(self, total: int) -> None:
        if self._deferred_error:
            raise self._deferred_error
        if self.phase == DURING or self._step_is_open:
            raise ToolkitError(
                "A run.steps loop began while another was still open. Loops cannot be nested. Let each run to its "
                "end or leave it with `break`, and do not keep enumerate, zip or iter of it in a variable."
                + self._context.own_code.here()
            )
        self._wait_for_checkpoint("the start of run.steps")
        self._context.plugins.tell("leaving_weights")
        self.loops.go_to_next(self.step, total)
        self._recorder.begin_loop(self.loops.ends)
        self._steps_taken, self._steps_before = 0, self._steps_before + self._steps_taken
        self._context.calls.clear()  # its first calls get the closer look, as they do in a resume
        if self._context.sharder:
            self._context.sharder.resume_training()

    def _go_on_or_stop(self) -> None:
        """The last loop's end is saved, so this is a place to stop at."""
        context = self._context
        context.plugins.tell("next_loop_began", self)
        if self.stop.has_deadline and self._steps_before:
            self.stop.heed_the_deadline()
        if any(context.world.gather("the start of run.steps", self.stop.is_requested)):
            raise Interrupted

    def _leave_early(self, frame: FrameType | None) -> None:
        """Saved now, before the evaluation can change the weights. After an exception the other ranks are elsewhere."""
        if not is_leaving_in_order(frame):
            self._open_loop.note_weights()
            return
        try:
            self._end_step(left_early=True)
            self._end_training()
        except ToolkitError as error:  # perhaps on this rank alone, so the evaluation must not begin
            self._context.events.error(str(error))
            os._exit(1)
        except Exception as error:  # Python would drop it here
            self._deferred_error = error

    def _end_training(self) -> None:
        for learner in self._state.learners.values():
            learner.backend.end_training()
        if self._context.sharder:
            self._context.sharder.is_training = False
        self._context.disks.level()

    def _end(self) -> None:
        self.phase, self._context.step, self._context.is_last_step = AFTER, None, False
        self._open_loop.end()
        self._meter.pause()
        self._context.plugins.tell("loop_ended")
        self._context.streams.seed(AFTER, *[self.loops.number] * bool(self.loops.ends))

    def _close_row(self) -> tuple[Row, dict[str, bytes]]:
        fingerprint = self._state.fingerprint()
        row: Row = {"step": self.step, LOOP: self.loops.number} if self.loops.ends else {"step": self.step}
        row |= self._logged | ({"fingerprint": fingerprint} if fingerprint else {})
        pictures, self._logged, self._pictures, self._step_is_open = self._pictures, {}, {}, False
        return row, pictures

    def _save(self, is_end: bool, left_early: bool = False) -> None:
        self._recorder.begin_save(is_end)
        self._context.plugins.tell("saving")
        self._context.disks.collect()
        self._has_checkpoint = True
        if captured := self._state.capture(Progress(self.step, self.total, left_early)):
            self._recorder.save(captured)

    def _wait_for_checkpoint(self, moment: str) -> None:
        """A signal would end a rank that went on, and with it the checkpoint that it has a share in."""
        self._recorder.wait()
        self._context.world.gather(moment, None)

    def _write_logged(self) -> None:
        if self._logged or self._pictures:
            self._recorder.write_row({"step": self.step, **self._logged}, self._pictures)
        self._logged, self._pictures = {}, {}
