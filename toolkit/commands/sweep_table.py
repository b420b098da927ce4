"""The table at a sweep's end: a row for each setting, over its seeds, with the best setting first."""

import math
import re
import statistics
from collections.abc import Sequence

from toolkit.attempts.attempt import Ended
from toolkit.commands.sweep import Point
from toolkit.launcher.plain_text import printable
from toolkit.record.best import Best
from toolkit.record.folder import FINISHED
from toolkit.record.summary import Summary

_MOST_COLUMNS = 3
_RESULT = re.compile(r"(val|eval|test)\w*/.*|.*(loss|reward|accuracy)")


def results_table(results: list[tuple[Point, Ended]]) -> list[str]:
    """Its lines. A cell has the mean over seeds and the sample standard deviation."""
    groups: dict[str, list[Summary]] = {}
    for point, ended in results:
        setting = " ".join(value for value in point.values if not value.lstrip("+").startswith("seed=")) or "all"
        finished = [Summary.read(ended.folder)] if ended.outcome.status == FINISHED else []
        groups.setdefault(setting, []).extend(finished)
    everything = [run for runs in groups.values() for run in runs]
    main = min((run.best for run in everything if run.best), key=lambda best: best.is_latest, default=None)
    names = list(dict.fromkeys(name for run in everything for name in run.latest_as_stored))
    columns = sorted([name for name in names if _RESULT.fullmatch(name)] or names, key=lambda name: "/" not in name)
    ranking = [f"best {main.metric}", "at step"] if main and not main.is_latest else []
    columns = [*columns[:_MOST_COLUMNS], *([main.metric] if main else [])]
    rows = [["setting", "runs", *ranking, *dict.fromkeys(columns)]]
    for setting, runs in sorted(groups.items(), key=lambda group: _mean_cost(_bests(group[1], main))):
        row, bests = [setting, str(len(runs))], _bests(runs, main)
        if ranking:
            row += [_spread([each.value for each in bests]), _range([each.step for each in bests])]
        rows.append(row + [_spread([run.latest_as_stored.get(name) for run in runs]) for name in rows[0][len(row) :]])
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    caption = [f"Ranked by the {'last' if main.is_latest else 'best'} {printable(main.metric)}:"] if main else []
    return [*caption, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]


def _bests(runs: list[Summary], main: Best | None) -> list[Best]:
    """Of all the runs or of none."""
    found = [run.best for run in runs if run.best and main and run.best.metric == main.metric]
    return found if len(found) == len(runs) else []


def _mean_cost(bests: list[Best]) -> float:
    return statistics.fmean(each.cost for each in bests) if bests else math.inf


def _range(steps: list[int]) -> str:
    return " to ".join(map(str, sorted({min(steps), max(steps)}))) if steps else "-"


def _spread(values: Sequence[object]) -> str:
    numbers = [value for value in values if isinstance(value, int | float)]
    if not numbers or len(numbers) < len(values):  # a mean without the runs that went to NaN would flatter
        return "-"
    return f"{statistics.fmean(numbers):.5g}" + (f" ± {statistics.stdev(numbers):.2g}" if len(numbers) > 1 else "")
