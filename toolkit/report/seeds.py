"""Group the runs that differ only in their seed, and take their mean and spread."""

from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean, stdev

import numpy as np

from toolkit.config.keys import Config
from toolkit.record.best import Best
from toolkit.report.curves import Curve
from toolkit.report.entry import Entry


@dataclass(frozen=True)
class Group:
    # By their numbers in the report.
    runs: dict[int, Entry]
    settings: Config

    @property
    def first(self) -> Entry:
        return next(iter(self.runs.values()))

    @property
    def bests(self) -> list[Best]:
        """Empty unless every run has one of the same metric: a mean without those that went to NaN would flatter."""
        bests = [run.about.best for run in self.runs.values() if run.about.best]
        return bests if len(bests) == len(self.runs) and len({each.metric for each in bests}) == 1 else []

    @property
    def mean_best(self) -> Best | None:
        if not (bests := self.bests):
            return None
        value, step = fmean(each.value for each in bests), round(fmean(each.step for each in bests))
        return replace(bests[0], value=value, step=step)

    @property
    def spread_of_best(self) -> float | None:
        return stdev(each.value for each in self.bests) if len(self.bests) > 1 else None


@np.errstate(over="ignore", invalid="ignore")
def mean_curve(curves: list[Curve]) -> Curve | None:
    """Over the steps that every run reached. Its lows and highs lie one sample standard deviation away."""
    steps = min((curve.steps for curve in curves), key=lambda steps: steps[-1])
    steps = steps[steps >= max(curve.steps[0] for curve in curves)]
    if not len(steps):
        return None
    values = np.array([np.interp(steps, curve.steps, curve.means) for curve in curves])
    means, spreads = np.nan_to_num(values.mean(0)), np.nan_to_num(values.std(0, ddof=int(len(curves) > 1)))
    return Curve(steps, means, np.nan_to_num(means - spreads), np.nan_to_num(means + spreads), 0, None)


def group_by_seed(runs: list[Entry], settings: list[Config]) -> list[Group]:
    """A second run of one seed, such as a reproduction, begins another group. So does one of other code or data."""
    groups, by_kind = [], defaultdict[str, list[Group]](list)
    for number, (run, own) in enumerate(zip(runs, settings, strict=True)):
        shared = {key: value for key, value in own.items() if key != "seed"}
        alike = by_kind[repr((run.about.name, sorted(shared.items())))]
        group = next(
            (each for each in alike if all(_is_another_seed(run, other) for other in each.runs.values())), None
        )
        if group is None:
            groups.append(group := Group({}, shared))
            alike.append(group)
        group.runs[number] = run
    return groups


def _is_another_seed(a: Entry, b: Entry) -> bool:
    """Short runs may have read different parts of one data set, so only the files of both count."""
    same_inputs = all(b.inputs.get(name, content) == content for name, content in a.inputs.items())
    return a.seed != b.seed and same_inputs
