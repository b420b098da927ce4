"""Rank 0's writing of the record: a row for each step, what the steps took, and checkpoints in the background."""

import json
import re
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

import torch

from toolkit.config.secrets.hiding import Secrets
from toolkit.config.toolkit_keys import CheckpointKeys
from toolkit.core.checkpoint.captured import Captured, Receipt
from toolkit.core.checkpoint.pace import Pace
from toolkit.core.data.loader import Loader
from toolkit.core.device import peak_memory
from toolkit.errors import ToolkitError, did_you_mean
from toolkit.launcher.cores import has_spare_cores
from toolkit.launcher.folder_watch import FolderWatch
from toolkit.parallel.world import World
from toolkit.protocol.events import Events
from toolkit.protocol.job import TRAIN, Job
from toolkit.record.best import EARLIER_BEST, best_so_far, better, note_on_best
from toolkit.record.checkpoints import EARLIER_LOOPS, INTERIM, Checkpoint, Checkpoints, cost
from toolkit.record.earlier_loops import take_over
from toolkit.record.files import sync, write_json
from toolkit.record.folder import FolderLost, RunFolder
from toolkit.record.logged_pictures import PictureWriter
from toolkit.record.metrics import MetricsWriter, Row
from toolkit.record.performance import Performance, PerformanceWriter, performance_file

# A row of performance covers this share of the time so far, within these bounds in seconds.
_STRETCH_SHARE, _SHORTEST_STRETCH, _LONGEST_STRETCH = 0.02, 0.5, 30
# A rank's seconds in next(loader) so far, and its peak memory in bytes.
Usage = tuple[float, int]
# torch builds a dict of all its statistics to give one, which is too slow for every step.
_SECONDS_BETWEEN_LOOKS = 0.25


class Recorder:
    def __init__(self, job: Job, events: Events, world: World) -> None:
        self._training, self._events, self._run_dir = job.mode == TRAIN, events, job.run_dir
        self._watch = FolderWatch.in_rank(job)
        self._folder = RunFolder.pinned(self._watch.anchor) if self._training else RunFolder(Path(job.run_dir))
        self._settings = job.keys.checkpoint
        self._secrets = Secrets.named_by(job.config)
        checkpoint = Checkpoint.in_folder(Path(job.checkpoint)) if self._training and job.checkpoint else None
        restored = checkpoint.index if checkpoint else {}
        # A replay that begins at a checkpoint of the original has not made the earlier ones itself.
        self._start_of_replay = checkpoint if job.replay else None
        path = self._folder.metrics if self._training else self._watch.anchor.path / "metrics.jsonl"
        self._metrics = MetricsWriter(path, restored.get("row"))
        step = restored.get("step", -1)
        self._pictures = PictureWriter(path.parent, step)
        self._performance = PerformanceWriter(performance_file(self._folder), step) if self._training else None
        # What this attempt's steps have taken, and how much of that is in the record.
        self._so_far = self._measured = Performance()
        self._next_measure = 0.0
        self._row: Row = restored.get("row", {})
        self._latest: Row = restored.get("latest", {})
        best = [each for each in self._folder.checkpoints.best_first(self._settings)[:1] if self._training]
        self._best_cost = cost(best[0].own_row, self._settings) if best else None
        self._best = best_so_far(self._settings, self._folder.checkpoints.newest_first() if self._training else [])
        # The newest checkpoint, the ends of the loops before the present one, and what `run.load_best` has chosen.
        self._previous, self._earlier_loops = checkpoint, checkpoint.earlier_loops if checkpoint else []
        self._loaded_best: Checkpoint | None = None
        self._pace, self._is_interim = Pace(self._settings.minutes), False
        self._writing_slows_the_loop = not has_spare_cores(job.keys, world.uses_nccl, len(world.machines[0]))
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def begin_loop(self, earlier_loops: list[int]) -> None:
        """Each loop has a best checkpoint of its own."""
        self._earlier_loops, self._best_cost, self._best = list(earlier_loops), None, {}

    def write_row(self, row: Row, pictures: dict[str, bytes]) -> None:
        """A second row for one step adds to the first."""
        self._check_folder()
        self._row = self._row | row if self._row.get("step") == row["step"] else row
        self._latest |= row
        try:
            if pictures:
                self._pictures.write(row["step"], pictures)
            self._metrics.write(self._row)
        except OSError as error:
            raise self._cannot_write("A step's metrics", error) from None

    def end_step(self, row: Row, pictures: dict[str, bytes], total: int, so_far: Performance) -> None:
        notable = row["step"] == total or not row.keys() <= self._row.keys()
        self.write_row(row, pictures)
        self._so_far = so_far
        if so_far.seconds >= self._next_measure or row["step"] == total:
            self._write_performance()
        if self._events.is_due() or notable:
            self._events.progress(row, total, notable, so_far)
        if self._pending and self._pending.done():
            self.wait()

    def checkpoint_is_due(self, row: Row) -> bool:
        return self._regular_is_due(row) or self._pace.interim_is_due()

    def begin_save(self, is_end: bool) -> None:
        """The loop pauses from here until `save`. `is_end`: of the loop, or of this attempt."""
        self.wait()  # so that only one copy of the state is held at a time
        self._is_interim = not (is_end or self._regular_is_due(self._row))
        self._pace.save_began(self._is_interim)

    def save(self, captured: Captured) -> None:
        """Write `captured` as the checkpoint of the last row's step, while training goes on."""
        self._write_performance()  # a resume goes on from this step's totals
        if self._is_best(self._row):
            self._best_cost = cost(self._row, self._settings)
        imported = sorted({name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names)
        index: dict[str, Any] = {"row": dict(self._row), "latest": dict(self._latest)}
        index |= {EARLIER_LOOPS: self._earlier_loops} if self._earlier_loops else {}
        index |= {INTERIM: True} if self._is_interim else {}
        index[EARLIER_BEST] = note_on_best(self._settings, self._best)
        self._best = better(self._settings, self._best, self._row)
        self._pending = self._writer.submit(self._write, captured, index, self._pictures.take_unsynced(), imported)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        try:
            with self._events.patient():
                pending.result()
        except OSError as error:
            raise self._cannot_write("A checkpoint", error) from None

    def finish(self, result: object) -> None:
        self.wait()
        self._check_folder()
        self._write_performance()
        metric = self._settings.best_metric
        if self._training and metric and metric != CheckpointKeys.best_metric and metric not in self._latest:
            self._events.notice(
                f"checkpoint.best_metric is '{metric}', which no step logged, so the last checkpoint counts as the "
                f"best.{did_you_mean(metric, self._latest)}"
            )
        last = self._folder.checkpoints.at(self._row.get("step", 0))
        try:
            if self._training:  # a finished run is not resumed, so nothing would mend its last row after a power cut
                sync(self._folder.metrics)
            if self._training and result is not None:
                self._keep(result)
            if self._training and last.index and last.index["row"] != self._row:
                last.amend(self._row, self._latest)
                self._folder.checkpoints.prune(self._settings)
        except OSError as error:
            raise self._cannot_write("The evaluation's result", error) from None

    def turn_to_best(self) -> Checkpoint | None:
        """The best checkpoint, or None if it is the last. What is logged from now on does not rate the last."""
        self.wait()
        self._check_folder()
        last = self._folder.checkpoints.at(self._row.get("step", 0))
        if last.index and "own_row" not in last.index:
            last.amend(self._row, self._latest, own_row=self._row)
        stored = RunFolder(Path(self._run_dir)).checkpoints.best_first(self._settings)
        if (start := self._start_of_replay) and self._previous and start.loop == self._previous.loop:
            stored += Checkpoints(start.path.parent).best_first(self._settings, up_to=start.step)
        best = min(stored, key=lambda each: (cost(each.own_row, self._settings), each.step), default=last)
        self._loaded_best = None if best.step == last.step else best
        return self._loaded_best

    def _write_performance(self) -> None:
        stretch, self._measured = self._so_far - self._measured, self._so_far
        seconds = self._so_far.seconds
        self._next_measure = seconds + min(max(_STRETCH_SHARE * seconds, _SHORTEST_STRETCH), _LONGEST_STRETCH)
        try:
            if self._performance and stretch.steps:
                self._performance.write(self._row["step"], stretch)
        except OSError as error:
            raise self._cannot_write("A step's metrics", error) from None

    def _keep(self, result: object) -> None:
        try:
            text = json.dumps(result, default=lambda value: value.tolist())
        except (AttributeError, TypeError, ValueError):
            self._events.notice("What the experiment returned is not kept: return numbers, text, lists or dicts.")
        else:
            write_json(self._folder.result, self._secrets.hide_in_values(json.loads(text)))

    def _cannot_write(self, what: str, error: Exception) -> ToolkitError:
        self._check_folder()
        reason = str(error).replace(f"{self._folder.path}/", "")
        if isinstance(error, FileNotFoundError):
            advice = "A part of the folder was deleted or moved while the run trained. Put it back"
        else:
            advice = "The earlier checkpoints are untouched. Free some space"
        return ToolkitError(
            f"{what} could not be written to {self._run_dir} ({reason}). {advice}, then resume the run."
        )

    def _check_folder(self) -> None:
        """The launcher looks too, but it may be suspended, and only this keeps the next step from beginning."""
        if self._watch.anchor.has_left() and (loss := self._watch.loss()):
            raise FolderLost(loss)

    def _regular_is_due(self, row: Row) -> bool:
        by_step = any(every and row["step"] % every == 0 for every in (self._settings.every, self._settings.keep_every))
        return by_step or self._pace.regular_is_due() or self._is_best(row)

    def _is_best(self, row: Row) -> bool:
        candidate = cost(row, self._settings) if self._settings.best_metric in row else None
        return candidate is not None and (self._best_cost is None or candidate < self._best_cost)

    def _write(self, captured: Captured, index: dict[str, Any], pictures: list[Path], imported: list[str]) -> None:
        captured.share.staging.wait()  # a GPU takes no step until it has made its copies
        self._pace.loop_went_on()
        began = thread_time()
        with self._folder.checkpoints.writing(index["row"]["step"], index) as partial:
            index |= captured.write(partial, lambda: self._take_over_earlier_loops(partial))
            # A checkpoint vouches for the rows before it, so they must reach the disk first.
            sync(self._folder.metrics)
            for path in filter(Path.exists, pictures):  # they may be deleted to make room
                sync(path)
            write_json(self._folder.imports, imported)
        self._previous, self._loaded_best = self._folder.checkpoints.at(index["row"]["step"]), None
        self._folder.checkpoints.prune(self._settings)
        self._pace.write_ended(thread_time() - began if self._writing_slows_the_loop else 0)

    def _take_over_earlier_loops(self, folder: Path) -> Receipt:
        if not (self._earlier_loops and (previous := self._previous)):
            return Receipt()
        return Receipt(*take_over(folder, previous, previous.earlier_loops != self._earlier_loops, self._loaded_best))


class NoRecorder(Recorder):
    """For the other ranks."""

    def __init__(self) -> None:
        self._pending = None

    def begin_loop(self, earlier_loops: list[int]) -> None: ...

    def write_row(self, row: Row, pictures: dict[str, bytes]) -> None: ...

    def end_step(self, row: Row, pictures: dict[str, bytes], total: int, so_far: Performance) -> None: ...

    def checkpoint_is_due(self, row: Row) -> bool:
        return False

    def begin_save(self, is_end: bool) -> None: ...

    def finish(self, result: object) -> None: ...

    def turn_to_best(self) -> Checkpoint | None:
        return None


class Meter:
    """It measures by the host's clock and counters, and waits for no GPU and no other rank."""

    def __init__(self, device: torch.device, loaders: Sequence[Loader]) -> None:
        self._device, self._loaders = device, loaders
        self._began, self._seconds_at_pause, self._next_look, self._peak = 0.0, 0.0, 0.0, 0

    def start(self, is_first: bool) -> None:
        """The time between two loops does not count."""
        for loader in self._loaders if is_first else ():  # the set-up may have taken batches
            loader.samples_served, loader.seconds_waited = 0, 0.0
        self._began = perf_counter() - (0.0 if is_first else self._seconds_at_pause)

    def pause(self) -> None:
        self._seconds_at_pause = perf_counter() - self._began

    def usage(self, is_last: bool) -> Usage:
        if (now := perf_counter()) >= self._next_look or is_last:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            self._peak = max(self._peak, self._peak_memory())  # the experiment may reset torch's own peak
        return sum([loader.seconds_waited for loader in self._loaders]), self._peak

    def so_far(self, steps: int, by_rank: Sequence[Usage]) -> Performance:
        waits, peaks = zip(*by_rank, strict=True)
        samples = sum([loader.samples_served for loader in self._loaders])
        return Performance(steps, perf_counter() - self._began, samples, max(waits), max(peaks))

    def _peak_memory(self) -> int:
        if self._device.type != "cpu":
            return peak_memory(self._device)
        # getrusage would give the peak of the program that started this one. gVisor tells only the present figure.
        found = re.findall(rb"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_bytes())
        return max(map(int, found), default=0) * 1024
