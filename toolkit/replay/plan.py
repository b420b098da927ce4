"""Choose what `verify` replays, so that it differs from the original in all that must not matter."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.placement import choose_device, place
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.provenance import hardware
from toolkit.replay.replayer import Layout, Replayer, Say

_WINDOW = 20
# A window is stretched this far to reach the run's end or a checkpoint, whose digest also covers the optimizer.
_NEAR_STEPS, _NEAR_SECONDS = 100, 30
# To cross a resume is worth more: the steps between two checkpoints, or this many.
_FAR_STEPS = 1000


@dataclass(frozen=True)
class Window:
    # None is the run's start, which for a branch is its first checkpoint.
    after: Checkpoint | None
    last: int
    layout: Layout
    # Whether the replay goes on through what follows the loop.
    evaluates: bool = False
    # The steps at which it saves, and goes on in a new process. An extension needs that in any case.
    restores: tuple[int, ...] = ()

    @property
    def first(self) -> int:
        return self.after.step if self.after else 0

    def crosses(self, step: int) -> bool:
        """Whether something is replayed both before and after the end of `step`."""
        return self.first < step < self.last + self.evaluates


def plan_window(replayer: Replayer, after: str | None, steps: int | None, say: Say) -> Window:
    history, checkpoints = replayer.history, replayer.original.checkpoints
    near = max(_NEAR_STEPS, history.steps_within(_NEAR_SECONDS))
    start, crossed = replayer.origin, 0
    if after is None:
        start, crossed = _default_start(replayer, near, steps)
    elif after not in ("start", "0", str(history.first_step)):
        start = checkpoints.choose(after, replayer.experiment.keys.checkpoint, say)
        if start.step <= history.first_step and replayer.origin:  # the steps up to there are the parent's
            start = replayer.origin
        if start.step >= history.last_step and not history.finished:
            raise ToolkitError(f"No step follows the checkpoint {start.step}. Choose an earlier one, or --from start.")
    first = start.step if start else 0
    base = max(first, crossed)
    if steps:
        last = min(first + steps, history.last_step)
    elif history.last_step <= base + near:
        last = history.last_step
    else:
        saved = (each.step for each in checkpoints.newest_first() if base + _WINDOW <= each.step <= base + near)
        last = min(saved, default=base + _WINDOW)
    # In the middle of the longest stretch that the original ran without a stop.
    stops = [first, *(step for step in history.resumes if first < step < last), last]
    begin, end = max(pairwise(stops), key=lambda pair: pair[1] - pair[0])
    restores = ((begin + end) // 2,) if end - begin > 1 else ()
    evaluates = history.finished and last == history.last_step
    return Window(start, last, _other_layout(replayer, first, last), evaluates, restores)


def opening_before(replayer: Replayer, window: Window, steps: int | None) -> Window | None:
    """The run's first steps, if `window` lacks them. What depends on the ranks mostly shows there, as it builds up."""
    history = replayer.history
    if window.first <= history.first_step or history.changed_at > history.first_step:
        return None
    last = min(history.first_step + min(steps or _WINDOW, _WINDOW), window.first)
    return Window(replayer.origin, last, _other_layout(replayer, history.first_step, last))


def recorded_layout(replayer: Replayer, step: int) -> Layout:
    """The layout of the step after `step` or, if this machine is too small for it, the nearest that may replace it."""
    config, nproc = replayer.experiment.config, replayer.history.nproc_after(step)
    if replayer.takes_any_ranks:
        most = min(nproc, max(8, hardware.usable_cores()))
        nproc = _first_that_fits(replayer, range(most, 0, -1)) or place(config)[1]
    return Layout(nproc, replayer.original.read_keys().workers)


def named_layout(replayer: Replayer, step: int) -> Layout:
    """What the user named, and the rest as recorded."""
    config = replayer.experiment.config
    nproc = place(config)[1] if "nproc" in replayer.named else recorded_layout(replayer, step).nproc
    return Layout(nproc, replayer.experiment.keys.workers)


def sound_starts(replayer: Replayer, before: int) -> Iterable[Checkpoint | None]:
    """Where a replay can begin and then agree with the record, the latest first."""
    earliest, first = replayer.history.changed_at, replayer.history.first_step
    for each in replayer.original.checkpoints.newest_first():
        if max(first + 1, earliest) <= each.step < before and not each.reserve().damage():
            yield each
    if earliest <= first:
        yield replayer.origin


def is_near_the_start(replayer: Replayer, step: int) -> bool:
    """Whether a replay from the start can reach `step`, and soon enough."""
    history = replayer.history
    return not history.changed_at and step - history.first_step <= max(_FAR_STEPS, history.steps_within(_NEAR_SECONDS))


def describe_coverage(replayer: Replayer, window: Window, opening: Window | None = None) -> tuple[list[str], list[str]]:
    """The parts of the promise that replays of `window` and its `opening` test, and those that it does not."""
    history, layout, first, last = replayer.history, window.layout, window.first, window.last
    covered: list[str] = []
    missed: list[str] = []

    def note(tested: object, yes: str, no: str) -> None:
        (covered if tested else missed).append(yes if tested else no)

    if opening:
        covered.append(f"the first steps, {opening.first + 1} to {opening.last}, with {opening.layout}")
    for step in history.resumes:
        kind = "extension" if step in history.extensions else "resume"
        crossed = window.crosses(step) or (opening and opening.crosses(step))
        how = "restored there as the original was" if kind == "extension" else "run straight through"
        note(crossed, f"the {kind} at step {step}, {how}", f"the {kind} at step {step}")
    restored = abbreviate(str(step) for step in (first, *window.restores) if step and step not in history.resumes)
    note(restored, f"a restore in a new process after step {restored}", "a restore")
    counts, workers = history.rank_counts(first, last), replayer.original.read_keys().workers
    had, why = " and ".join(map(str, sorted(counts))), ""
    if replayer.manifest.needs_one_rank:
        why = ", on which this run would be stopped"
    elif not replayer.takes_any_ranks:
        why = ", which this run does not promise"
    elif choose_device(replayer.experiment.keys) == "cuda" and len(hardware.gpus()) == 1:
        why = " (on one GPU, pass nproc=2 share_gpus=true)"
    note(counts != {layout.nproc}, f"nproc={layout.nproc}, where the original had {had}", f"another rank count{why}")
    # The record holds only the last attempt's config, and not what the code asks for.
    before = f"where the original {'last ' * bool(history.resumes)}had {workers}"
    other_workers = f"workers={layout.workers}, {before} (not for a loader whose code sets its workers)"
    note(layout.workers != workers, other_workers, "another worker count")
    if history.finished:
        note(window.evaluates, "the evaluation and the result", "the evaluation and the result (--from last runs them)")
    outside = [
        f"{low} to {high}"
        for low, high in (((opening.last if opening else history.first_step) + 1, first), (last + 1, history.last_step))
        if low <= high
    ]
    return covered, missed + [f"steps {' and '.join(outside)} (toolkit reproduce runs all)"] * bool(outside)


def _default_start(replayer: Replayer, near: int, steps: int | None) -> tuple[Checkpoint | None, int]:
    """Where to begin, and the last resume that the window is to cross (0: none)."""
    history = replayer.history
    far = steps - 1 if steps else max(near, _FAR_STEPS, replayer.original.read_keys().checkpoint.every or 0)
    if not history.resumes:
        return next(iter(sound_starts(replayer, history.last_step))), 0
    starts = {each.step if each else 0: each for each in sound_starts(replayer, history.last_step)}
    for resume in reversed(history.resumes):
        if earlier := [step for step in starts if resume - far <= step < resume]:
            # State that acts late, such as a patience counter, shows best from the earliest start.
            return starts[min((step for step in earlier if resume - step <= near), default=max(earlier))], resume
    if not starts and history.changed_at == history.last_step and history.finished:
        return replayer.original.checkpoints.at(history.last_step), 0
    return next(iter(starts.values()), replayer.origin), 0


def _other_layout(replayer: Replayer, first: int, last: int) -> Layout:
    layout = named_layout(replayer, first)
    if replayer.named & {"nproc", "workers"} or replayer.manifest.debug:
        return layout
    return Layout(other_rank_count(replayer, first, last) or layout.nproc, 0 if layout.workers else 2)


def other_rank_count(replayer: Replayer, first: int, last: int) -> int | None:
    """One that these steps did not have, if the run takes any and this machine has room for it."""
    if not replayer.takes_any_ranks:
        return None
    had = replayer.history.rank_counts(first, last)
    on_gpus = choose_device(replayer.experiment.keys) == "cuda"
    # Two ranks can take turns on one core. Otherwise, the count nearest to the original's needs the least new memory.
    most = len(hardware.gpus()) if on_gpus else max(2, hardware.usable_cores() // replayer.experiment.keys.threads)
    counts = [*range(min(most, max(had)), 0, -1), *range(2, max(most, 3) + 1)]
    return _first_that_fits(replayer, (count for count in counts if count not in had))


def _first_that_fits(replayer: Replayer, counts: Iterable[int]) -> int | None:
    for count in counts:
        with contextlib.suppress(ToolkitError):  # too few GPUs, or a DeepSpeed file that fixes the count
            return place(replayer.experiment.config | {"nproc": count})[1]
    return None
