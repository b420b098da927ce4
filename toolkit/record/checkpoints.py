"""Checkpoints as files: commit one atomically, check it, choose one, and prune the rest."""

import fcntl
import hashlib
import json
import math
import os
import re
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from toolkit.config.toolkit_keys import CheckpointKeys
from toolkit.errors import ToolkitError
from toolkit.record.fetching import fetch
from toolkit.record.files import sha256_of, sync, write_json
from toolkit.record.metrics import Row

INDEX = "checkpoint.json"
TENSOR_DIGESTS = "digests.json"
# Which files hold frozen weights, and how to tell that those are still the same.
FROZEN = "frozen-weights.json"
# What the run's output/ held at that step.
OUTPUT_FILES = "output-files.json"
# The stems of two pairs of files. No learner can take these names: theirs are identifiers.
TRAINING_STATE = "training-state"
# What the run found by itself. It may hold timings, so it is no part of the digest.
LOOP_VARIABLES = "loop-variables"
# The stem of the file with the values of `run.keep`. It holds no tensor, so it is no part of the digest either.
KEPT_VALUES = "kept-values"
# In the index, from a run's second `run.steps` loop on.
EARLIER_LOOPS = "earlier_loops"
# In the index of one that only `checkpoint.minutes=auto` asked for. The next checkpoint replaces it.
INTERIM = "interim"
_FOLDER_NAME = re.compile(r"step-(\d+)")


@dataclass
class Checkpoint:
    path: Path
    step: int

    @classmethod
    def in_folder(cls, path: Path) -> "Checkpoint":
        return cls(path, int(path.name.removeprefix("step-")))

    @cached_property
    def index(self) -> dict[str, Any]:
        """`digest`, `files` (SHA-256 by name), `row` (this step's metrics) and `latest`; empty if damaged."""
        try:
            index = dict(json.loads((self.path / INDEX).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}
        is_sound = index.pop("checksum", None) == _checksum(index) and index["step"] == self.step
        # The folder may come from someone else's archive.
        return index if is_sound and all("/" not in name and name.strip(".") for name in index["files"]) else {}

    @property
    def own_row(self) -> Row:
        """The metrics of these very weights. `row` may go on with those of the best ones, logged after the loop."""
        return dict(self.index.get("own_row", self.index.get("row", {})))

    @property
    def earlier_loops(self) -> list[int]:
        """The last step of each `run.steps` loop before this checkpoint's."""
        return list(self.index.get(EARLIER_LOOPS, []))

    @property
    def loop(self) -> int:
        return len(self.earlier_loops) + 1

    @property
    def has_variables(self) -> bool:
        """One that the first release wrote has none."""
        return self.file(f"{LOOP_VARIABLES}.json").exists()

    def file(self, name: str) -> Path:
        return fetch(self.path / name)

    @property
    def is_interim(self) -> bool:
        return INTERIM in self.index

    def reserve(self) -> Self:
        """A live run would remove an interim checkpoint within a minute. It does not while this object lives."""
        if self.is_interim:
            with suppress(OSError):  # it is gone already, or the file system has no locks
                weakref.finalize(self, os.close, descriptor := os.open(self.path / INDEX, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        return self

    def is_reserved(self) -> bool:
        try:
            with (self.path / INDEX).open("r+b") as index:  # NFS gives this lock only to a writer
                fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def tensor_files(self, stem: str) -> list[Path]:
        """The one file of a stem, or its several."""
        pattern = re.compile(rf"{re.escape(stem)}(-\d+-of-\d+)?\.safetensors")
        return [self.path / name for name in self.index["files"] if pattern.fullmatch(name)]

    def damage(self) -> str | None:
        """What is wrong with this checkpoint's files, or None. They are read side by side."""
        if not self.index:
            return f"{INDEX} is missing or damaged"
        fetch(self.path)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as readers:
            return next(filter(None, readers.map(self._damage_to, self.index["files"])), None)

    def refusal(self, damage: str) -> ToolkitError:
        return ToolkitError(
            f"The checkpoint {self.path} is damaged: {damage}. Restore it from a copy, or choose another step."
        )

    def _damage_to(self, name: str) -> str | None:
        if not (self.path / name).is_file():
            return f"{name} is missing"
        return (
            None if sha256_of(self.path / name) == self.index["files"][name] else f"{name} does not match its checksum"
        )

    def amend(self, row: Row, latest: Row, own_row: Row | None = None) -> None:
        """Add what was logged after the save, so that a last evaluation counts toward the best checkpoint."""
        self.index.update(row=row, latest=latest, **({} if own_row is None else {"own_row": own_row}))
        _write_index(self.path, self.index)


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"step-{step:08d}", step)

    def partial(self, step: int) -> Path:
        """Where a checkpoint is until all of it is written, and once it is to be deleted."""
        return self.path / f".partial-{step}"

    def newest_first(self) -> list[Checkpoint]:
        names = (_FOLDER_NAME.fullmatch(path.name) for path in self.path.glob("step-*"))
        found = [Checkpoint(self.path / name[0], int(name[1])) for name in names if name]
        return sorted(found, key=lambda checkpoint: -checkpoint.step)

    def best_first(self, settings: CheckpointKeys, up_to: float = math.inf) -> list[Checkpoint]:
        """Those of the latest loop up to that step, since the metric may mean something else in each."""
        return _best_first(of_the_latest_loop([each for each in self.newest_first() if each.step <= up_to]), settings)

    def choose(self, which: str, settings: CheckpointKeys, notify: Callable[[str], None]) -> Checkpoint:
        """`which` is `best` (the last, if no step logged the metric), `last`, a step, or a checkpoint's folder."""
        stored = self.newest_first()
        if which in ("best", "last"):
            candidates = (self.best_first(settings) if which == "best" else []) + stored
        else:
            name = Path(which).name
            candidates = [each for each in stored if name in (each.path.name, str(each.step))]
        if chosen := first_sound([each.reserve() for each in candidates], notify):
            return chosen
        steps = ", ".join(str(each.step) for each in reversed(stored))
        advice = f"Choose best, last, or one of the steps {steps}." if stored else "Train or resume the run first."
        raise ToolkitError(f"{self.path.parent} has no sound checkpoint '{which}'. {advice}")

    def named(self, which: str, settings: CheckpointKeys) -> Checkpoint:
        """Unlike `choose`, it gives a damaged one, since another would pass for the weights that were asked for."""
        run, stored = self.path.parent, self.newest_first()
        if not stored:
            raise ToolkitError(f"{run} has no checkpoint. Wait for its first, or resume the run if it has stopped.")
        if which == "best":
            unreadable = [each for each in stored if not each.index]  # any of these may be the best
            return (unreadable or self.best_first(settings) or stored)[0].reserve()
        for each in stored:
            if which in ("last", each.path.name) or (which.isdecimal() and int(which) == each.step):
                return each.reserve()
        steps = ", ".join(str(each.step) for each in reversed(stored))
        raise ToolkitError(
            f"{run} has no checkpoint '{which}'. Choose best, last, or one of the steps {steps}. To have more to "
            "choose from, train with checkpoint.keep_every=N."
        )

    @contextmanager
    def writing(self, step: int, index: dict[str, Any]) -> Iterator[Path]:
        """Fill the yielded folder, and `index`. One rename makes it a checkpoint, once all of it is on the disk.

        `index["files"]` may give the SHA-256 of files that are on the disk already. Other ranks may write those.
        """
        partial = self.partial(step)
        partial.mkdir(exist_ok=True)
        try:
            yield partial
            files = dict(index.get("files", {}))
            for name in files:
                (partial / name).stat()
            for file in partial.iterdir():
                if file.name not in files:
                    sync(file)
                    files[file.name] = sha256_of(file)
            _write_index(partial, {"step": step, **index, "files": dict(sorted(files.items()))})
            sync(partial)
            partial.rename(self.at(step).path)
            sync(self.path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, settings: CheckpointKeys) -> None:
        kept = worth_keeping(stored := self.newest_first(), settings)
        kept |= {each.step for each in stored if each.is_interim and each.is_reserved()}
        for checkpoint in stored:
            if checkpoint.step not in kept:
                # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
                shutil.rmtree(checkpoint.path.rename(self.partial(checkpoint.step)))

    def rewind(self, sound: Checkpoint | None) -> None:
        """Clear the way for the steps after `sound`. Damaged checkpoints are kept aside, in case they are of use."""
        for partial in self.path.glob(".partial-*"):
            shutil.rmtree(partial)
        for checkpoint in self.newest_first():
            if sound is None or checkpoint.step > sound.step:
                checkpoint.path.rename(self.path / f"damaged-{checkpoint.path.name}-{time.time_ns()}")


def worth_keeping(stored: list[Checkpoint], settings: CheckpointKeys) -> set[int]:
    """The steps of the newest, of each loop's best and last, and of `keep_every`. `stored` has the newest first."""
    regular, every = [each for each in stored if not each.is_interim], settings.keep_every
    newest = stored[:1] + (regular if settings.keep == "all" else regular[: settings.keep])
    kept = {each.step for each in newest}.union(*(each.earlier_loops for each in stored))
    for loop in {each.loop for each in stored}:
        kept |= {best.step for best in _best_first([each for each in stored if each.loop == loop], settings)[:1]}
    return kept | {each.step for each in stored if every and each.step % every == 0}


def of_the_latest_loop(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    latest = max((each.loop for each in checkpoints), default=1)
    return [each for each in checkpoints if each.loop == latest]


def _best_first(checkpoints: list[Checkpoint], settings: CheckpointKeys) -> list[Checkpoint]:
    """Those whose step logged `checkpoint.best_metric`. The earlier step wins a tie."""
    costs = [(cost(each.own_row, settings), each.step, each) for each in checkpoints]
    return [each for _, _, each in sorted(entry for entry in costs if entry[0] is not None)]


def first_sound(candidates: list[Checkpoint], notify: Callable[[str], None]) -> Checkpoint | None:
    for checkpoint in candidates:
        if not (damage := checkpoint.damage()):
            return checkpoint
        notify(f"Skipping the damaged checkpoint {checkpoint.path}: {damage}.")
    return None


def cost(row: Row, settings: CheckpointKeys) -> float | None:
    """The row's `checkpoint.best_metric`, signed so that lower is better."""
    value = row.get(settings.best_metric) if settings.best_metric else None
    if not isinstance(value, int | float):
        return None
    return value if settings.best_mode == "min" else -value


def _write_index(folder: Path, index: dict[str, Any]) -> None:
    write_json(folder / INDEX, {**index, "checksum": _checksum(index)})


def _checksum(index: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
