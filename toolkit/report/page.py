"""Put the page together, and write it."""

import base64
import hashlib
import json
import os
import shlex
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

import toolkit
from toolkit.config.guarantee import EXACT
from toolkit.config.keys import Config, operational_keys
from toolkit.errors import ToolkitError
from toolkit.record.best import Best, main_metric
from toolkit.record.folder import BRANCH, RunFolder
from toolkit.record.summary import reading
from toolkit.record.values import shorten, spell_metric, spell_seconds
from toolkit.report import charts
from toolkit.report.curves import Curve
from toolkit.report.entry import Entry, read_entry
from toolkit.report.labels import short_labels
from toolkit.report.seeds import Group, group_by_seed, mean_curve

_MARK = b'<meta name="generator" content="toolkit report'
_MOST_CHARTS = 60
_COLOURS = 10


def write_report(folders: list[RunFolder], path: Path, title: str | None, most_pictures: int) -> None:
    if most_pictures < 0:
        raise ToolkitError(f"--pictures is {most_pictures}, but must be a whole number from 0 up.")
    _require_free(path)
    unique = {folder.path.resolve(): folder for folder in folders}
    runs = [read_entry(folder, most_pictures) for folder in unique.values()]
    with reading(*unique.values()):
        page = _render(runs, title)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _require_free(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if _MARK in file.read(1024):
                return
    if path.exists():
        raise ToolkitError(f"{path} exists and is not a report, so it is left alone. Name another file with -o.")


def _render(runs: list[Entry], title: str | None) -> str:
    template, style, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html.jinja", "page.css", "page.js")
    )
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(metric=spell_metric, setting=_spell_setting, command=shlex.join, shorten=shorten)
    environment.filters.update(seconds=spell_seconds)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    bests, settings = [run.about.best for run in runs], _settings(runs)
    main = main_metric((run.about.best, run.about.latest) for run in runs)
    groups = group_by_seed(runs, settings)
    groups = groups if len(groups) < len(runs) else []
    group_of = {number: index for index, group in enumerate(groups) for number in group.runs}
    charted, speeds = _charted([run.curves for run in runs], main), _charted([run.performance for run in runs], None)
    return environment.from_string(template).render(
        title=title or _title(runs),
        version=toolkit.__version__,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        colours=_COLOURS,
        runs=runs,
        labels=_labels(runs, settings),
        # Seeds share their setting's colour, unless that would leave only one.
        shades=[group_of[number] if len(groups) > 1 else number for number in range(len(runs))],
        main=main,
        ranking=_ranking(bests, main),
        groups=groups,
        group_of=group_of,
        group_labels=_labels([group.first for group in groups], [group.settings for group in groups]),
        group_ranking=_ranking([group.mean_best for group in groups], main),
        twins=_twins(runs),
        frame=charts,
        charts=[_chart(name, [run.curves for run in runs], groups) for name in charted[:_MOST_CHARTS]],
        charts_left_out=charted[_MOST_CHARTS:],
        speed_charts=[_chart(name, [run.performance for run in runs], groups) for name in speeds],
        speeds=[run.about.describe_performance() for run in runs],
        metrics=list(dict.fromkeys(name for run in runs for name in run.about.latest)),
        differences=_config_differences(runs),
        pictures=_steps_of_pictures(runs),
    )


def _title(runs: list[Entry]) -> str:
    names = {run.about.name for run in runs}
    if len(runs) == 1:
        return names.pop()
    return f"{len(runs)} runs of {names.pop()}" if len(names) == 1 else f"{len(runs)} runs"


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
            cells = [_spell_setting(run.config[key]) if key in run.config else None for run in runs]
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


def _spell_setting(value: Any) -> str:
    return shorten(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False), 2000)
