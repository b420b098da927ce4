"""All that the page shows of the runs of one experiment, side by side."""

import json
from typing import Any

from toolkit.config.guarantee import EXACT
from toolkit.config.keys import Config, operational_keys
from toolkit.record.best import Best, main_metric
from toolkit.record.folder import BRANCH
from toolkit.record.values import shorten
from toolkit.report import charts
from toolkit.report.curves import Curve, read_curves
from toolkit.report.entry import Entry
from toolkit.report.labels import chosen_names, shared_name, short_labels, with_chosen_names
from toolkit.report.seeds import Group, group_by_seed, mean_curve

_MOST_CHARTS, _MOST_CHARTS_OF_AN_OPENING, _MOST_OPENINGS = 60, 12, 2
# A run is short beside one that has this many times its steps.
_SHORT = 5
_COLOURS = 10


def compare(runs: list[Entry]) -> dict[str, Any]:
    """The variables of comparison.html.jinja."""
    bests, settings = [run.about.best for run in runs], _settings(runs)
    main = main_metric((run.about.best, run.about.latest) for run in runs)
    groups = group_by_seed(runs, settings)
    groups = groups if len(groups) < len(runs) else []
    group_of = {number: index for index, group in enumerate(groups) for number in group.runs}
    charted, speeds = _charted([run.curves for run in runs], main), _charted([run.performance for run in runs], None)
    folders = chosen_names([(run.about.path, run.about.name) for run in runs])
    group_folders = [shared_name([folders[number] for number in group.runs]) for group in groups]
    telling = _labels(runs, settings)
    group_telling = _labels([group.first for group in groups], [group.settings for group in groups])
    return {
        "colours": _COLOURS,
        "runs": runs,
        "labels": with_chosen_names(folders, telling),
        "telling": telling,
        # Seeds share their setting's colour, unless that would leave only one.
        "shades": [group_of[number] if len(groups) > 1 else number for number in range(len(runs))],
        "main": main,
        "ranking": _ranking(bests, main),
        "groups": groups,
        "group_of": group_of,
        "group_labels": with_chosen_names(group_folders, group_telling),
        "group_telling": group_telling,
        "group_ranking": _ranking([group.mean_best for group in groups], main),
        "twins": _twins(runs),
        "frame": charts,
        "charts": [_chart(name, [run.curves for run in runs], groups) for name in charted[:_MOST_CHARTS]],
        "charts_left_out": charted[_MOST_CHARTS:],
        "openings": {last: _opening(runs, last, main, groups) for last in _short_lengths(runs)},
        "speed_charts": [_chart(name, [run.performance for run in runs], groups) for name in speeds],
        "speeds": [run.about.describe_performance() for run in runs],
        "metrics": list(dict.fromkeys(name for run in runs for name in run.about.latest)),
        "differences": _config_differences(runs),
        "pictures": _steps_of_pictures(runs),
    }


def _short_lengths(runs: list[Entry]) -> list[int]:
    """The lengths of the runs that a chart of the longest would squeeze against its axis, longest first."""
    lengths: list[int] = []
    for length in sorted({run.last_step for run in runs if run.last_step > 1}, reverse=True):
        if not lengths or length * _SHORT <= lengths[-1]:
            lengths.append(length)
    return lengths[1 : 1 + _MOST_OPENINGS]


def _opening(runs: list[Entry], last: int, main: str | None, groups: list[Group]) -> list[charts.Chart]:
    """The steps up to `last`, of the metrics that the short runs have. A long run's are read again, in full detail."""
    by_run = [run.curves if run.last_step <= last else read_curves(run.about.folder.metrics, last) for run in runs]
    names = _charted([run.curves for run in runs if run.last_step <= last], main)
    return [_chart(name, by_run, groups) for name in names[:_MOST_CHARTS_OF_AN_OPENING]]


def _ranking(bests: list[Best | None], main: str | None) -> list[int]:
    ranks = {number: best.rank(main) for number, best in enumerate(bests) if best}
    return sorted(ranks, key=ranks.__getitem__) + [number for number, best in enumerate(bests) if not best]


def _charted(by_run: list[dict[str, Curve]], main: str | None) -> list[str]:
    """A single point is no curve; the table has it. The main metric, evaluations and losses come first."""
    names = dict.fromkeys(name for curves in by_run for name, curve in curves.items() if len(curve.steps) > 1)
    return sorted(names, key=lambda name: (name != main, not name.startswith("val/"), name not in ("loss", "reward")))


def _chart(name: str, by_run: list[dict[str, Curve]], groups: list[Group]) -> charts.Chart:
    curves = {number: each[name] for number, each in enumerate(by_run) if name in each and len(each[name].steps)}
    means, cut_short = {}, set()
    for index, group in enumerate(groups):
        members = [curves[number] for number in group.runs if number in curves]
        if mean := mean_curve(members) if len(members) == len(group.runs) else None:
            means[index] = mean
        if not mean or any(each.steps[-1] > 1.01 * mean.steps[-1] for each in members):
            cut_short.add(index)
    return charts.lay_out(name, curves, means, cut_short)


def _steps_of_pictures(runs: list[Entry]) -> list[tuple[str, list[int | None]]]:
    """Logged ones first, each with its steps. A written one has the step None."""
    steps: dict[tuple[bool, str], set[int | None]] = {}
    for name, step in (key for run in runs for key in run.pictures):
        steps.setdefault((step is None, name), set()).add(step)
    return [(name, sorted(steps[is_written, name], key=lambda step: step or 0)) for is_written, name in sorted(steps)]


def _config_differences(runs: list[Entry]) -> list[dict[str, Any]]:
    """The keys that can change a result come first, and among them those with two values, not just gaps."""
    rows: list[dict[str, Any]] = []
    for key in dict.fromkeys(key for run in runs for key in run.config if key != "run_dir"):
        values = [repr(run.config[key]) for run in runs if key in run.config]
        decisive = _is_decisive(key, runs)
        varies = len(set(values)) > 1
        if varies or (decisive and len(values) < len(runs)):
            cells = [spell_setting(run.config[key]) if key in run.config else None for run in runs]
            rows.append({"key": key, "cells": cells, "decisive": decisive, "varies": varies})
    return sorted(rows, key=lambda row: (not row["decisive"], not row["varies"]))


def _is_decisive(key: str, runs: list[Entry]) -> bool:
    """Whether it can change a result."""
    if key == "nproc":
        return any(run.about.guarantee != EXACT for run in runs)
    section = key.partition(".")[0]
    return any(section not in operational_keys(run.about.config, run.about.format_version) for run in runs)


def _settings(runs: list[Entry]) -> list[Config]:
    """What can change each run's result. For a branch, that includes where it left its parent."""
    return [
        {key: value for key, value in run.config.items() if _is_decisive(key, runs)}
        | ({"branched": parent.step} if (parent := run.about.parent) and parent.kind == BRANCH else {})
        for run in runs
    ]


def _labels(runs: list[Entry], settings: list[Config]) -> list[str]:
    return short_labels([run.about.name for run in runs], settings, [run.about.id for run in runs])


def _twins(runs: list[Entry]) -> list[int | None]:
    """For each run, the number of an earlier one with the same digest. Its curves lie on top of that one's."""
    digests = [run.about.digest for run in runs]
    return [
        digests.index(digest) if digest and digest in digests[:number] else None
        for number, digest in enumerate(digests)
    ]


def spell_setting(value: Any) -> str:
    return shorten(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False), 2000)
