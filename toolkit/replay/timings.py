"""Find out which logged values are timings, by replaying a few steps under a synthetic clock.

A timing changes with the clock, and with nothing else. Each replay's clock ticks alike but starts at another
moment, so a duration comes out the same in all of them, and a score from a generator that the clock seeds does not.
"""

import re
import time
from bisect import bisect_left
from itertools import takewhile
from typing import Any

from toolkit.record.logged import differing_names
from toolkit.record.metrics import Row
from toolkit.replay.plan import Window
from toolkit.replay.replayer import Replayer, Say
from toolkit.replay.retry import tries
from toolkit.replay.trial import Trial, scratch_trial

# Between the origins of two clocks: further than two other values, such as process ids, lie apart by chance.
_SHIFT = 10_007.375
_STEPS = 5
# A launch takes about as long as this many short steps.
_LAUNCH = 100
_TIME_OF_DAY = re.compile(r"\d:\d\d|\d{4}-?\d\d-?\d\d")
_PARTS_OF_A_DATE = re.compile(r"(?:[\d. ]|[A-Z][a-z]{2}\b|[AP]M)+")


def measure_timings(replayer: Replayer, trial: Trial, suspects: dict[str, list[int]], say: Say) -> dict[str, bool]:
    """Whether each of the `suspects`, given with the steps at which `trial` differs in it, is a timing."""
    found: dict[str, bool] = {}
    while left := {name: steps for name, steps in suspects.items() if name not in found}:
        # The steps around the rarest value are likely to hold the others too.
        window = _short_window(replayer, trial, min(left.values(), key=len))
        names = [name for name, steps in left.items() if _next_in(steps, window.first, window.last) is not None]
        timings = _timings_among(replayer, trial, window, names, say)
        found |= {name: name in timings for name in names}
    return found


def _next_in(steps: list[int], first: int, last: int) -> int | None:
    """The first of `steps` that a replay from `first` to `last` logs."""
    place = bisect_left(steps, first + 1 if 0 < first < last else first)
    return steps[place] if place < len(steps) and steps[place] <= last else None


def _short_window(replayer: Replayer, trial: Trial, steps: list[int]) -> Window:
    whole = trial.window
    starts = {each.step: each for each in trial.folder.checkpoints.newest_first()} | {whole.first: whole.after}
    choices = []
    for first in starts:
        # The last checkpoint serves only what is logged after the loop, and so at no earlier step.
        serves = first < whole.last or (whole.evaluates and steps == [first]) or first == whole.first
        if serves and (step := _next_in(steps, first, whole.last)) is not None:
            choices.append((step - first + _LAUNCH * (first != whole.first), first, step))
    _, first, step = min(choices)
    last = min(step + _STEPS, whole.last, *(start for start in trial.starts if start >= step and start > first))
    evaluates = whole.evaluates if last == whole.last else last in replayer.history.earlier_ends
    if evaluates and last < whole.last:  # the end of an earlier leg is run as such only on the way to the next
        return Window(starts[first], last + 1, whole.layout)
    return Window(starts[first], last, whole.layout, evaluates)


def _timings_among(replayer: Replayer, trial: Trial, window: Window, names: list[str], say: Say) -> list[str]:
    def rerun(origin: float) -> dict[int, Row]:
        with scratch_trial(replayer, window, clock_origin=origin) as probe:
            return _sound_rows(probe)

    # Another start, a restore or other files can each change a value, so only the clock may set the two replays apart.
    if window.after == trial.window.after and not any(map(window.crosses, trial.window.restores)):
        real = {row["step"]: row for row in takewhile(lambda row: row["step"] <= window.last, trial.rows())}
    else:
        with tries(replayer, window, lambda probe: probe.complete, say) as tried:
            real = _sound_rows(tried.trial)
    origin = float(int(time.time()))
    first = rerun(origin)
    recorded = {row["step"]: row for row in trial.rows(replayer.original) if row["step"] in first}
    moved = {
        name: [
            (row.get(name), real[step].get(name))
            for step, row in first.items()
            if step in real and _moved(name, row, real[step], recorded[step])
        ]
        for name in names
    }
    names = [name for name in names if moved[name]]
    # The first step after a restore may subtract a moment that the real clock put into the checkpoint.
    tainted = window.first + 1 if window.first and len(first) > 2 else None
    for count in range(1, 4):
        # A coarse score, such as an accuracy, can come out the same twice by chance.
        if not names or (count > 1 and all(_is_telling(moved[name]) for name in names)):
            break
        other, shift = rerun(origin + count * _SHIFT), count * _SHIFT
        names = [
            name
            for name in names
            if other.keys() == first.keys()
            and all(
                _agree(row.get(name), other[step].get(name), shift)
                for step, row in first.items()
                if step != tainted or len(moved[name]) == 1
            )
        ]
    return names


def _sound_rows(probe: Trial) -> dict[int, Row]:
    """Only steps with the recorded weights count."""
    end = probe.departure[0] if probe.departure else probe.step + probe.complete
    return {row["step"]: row for row in probe.rows() if row["step"] < end}


def _moved(name: str, synthetic: Row, real: Row, recorded: Row) -> bool:
    """Whether the synthetic clock changed the value, or whether it is logged at all."""
    if (name in synthetic) != (name in real):
        return True
    return name in differing_names(synthetic, real) and name in differing_names(synthetic, recorded)


def _agree(one: Any, other: Any, shift: float) -> bool:
    """Equal as durations are, or as far apart as moments are."""
    if isinstance(one, int | float) and isinstance(other, int | float):
        return one == other or any(abs((other - one) / unit - shift) <= 1 for unit in (1, 1e3, 1e6, 1e9))
    if isinstance(one, str) and isinstance(other, str) and _TIME_OF_DAY.search(one):
        return _PARTS_OF_A_DATE.sub("0", one) == _PARTS_OF_A_DATE.sub("0", other)
    return bool(one == other)


def _is_telling(pairs: list[tuple[Any, Any]]) -> bool:
    """Whether the synthetic values are too many, or too far from the real ones, to be the work of chance."""
    numbers = [pair for pair in pairs if all(isinstance(each, float) and each > 0 for each in pair)]
    return len(pairs) >= _STEPS - 1 or any(max(pair) > 10 * min(pair) for pair in numbers)
