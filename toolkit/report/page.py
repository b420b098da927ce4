"""Put the page together, and write it."""

import base64
import hashlib
import json
import os
import shlex
from collections import Counter
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

import toolkit
from toolkit.config.keys import OPERATIONAL
from toolkit.errors import ToolkitError
from toolkit.record.folder import RunFolder
from toolkit.record.summary import reading
from toolkit.record.values import shorten, spell, spell_metric
from toolkit.report import charts
from toolkit.report.entry import Entry, read_entry

_MARK = b'<meta name="generator" content="toolkit report'
_MOST_CHARTS = 60
_COLOURS = 10


def write_report(folders: list[RunFolder], path: Path, title: str | None = None, most_pictures: int = 12) -> None:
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
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    charted = _charted_metrics(runs)
    return environment.from_string(template).render(
        title=title or (runs[0].about.name if len(runs) == 1 else f"{len(runs)} runs"),
        version=toolkit.__version__,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        colours=_COLOURS,
        runs=runs,
        labels=_labels(runs),
        twins=_twins(runs),
        frame=charts,
        charts=[_chart(runs, name) for name in charted[:_MOST_CHARTS]],
        charts_left_out=charted[_MOST_CHARTS:],
        metrics=list(dict.fromkeys(name for run in runs for name in run.about.latest)),
        differences=_config_differences(runs),
        pictures=sorted({name for run in runs for name in run.pictures}),
    )


def _charted_metrics(runs: list[Entry]) -> list[str]:
    """A single point is no curve; the table has it. Evaluations and losses come first."""
    names = dict.fromkeys(name for run in runs for name, curve in run.curves.items() if len(curve.steps) > 1)
    return sorted(names, key=lambda name: (not name.startswith("val/"), name not in ("loss", "reward")))


def _chart(runs: list[Entry], name: str) -> charts.Chart:
    curves = {number: run.curves[name] for number, run in enumerate(runs) if name in run.curves}
    return charts.lay_out(name, {number: curve for number, curve in curves.items() if len(curve.steps)})


def _config_differences(runs: list[Entry]) -> list[dict[str, Any]]:
    """The keys that can change a result come first, and among them those with two values, not just gaps."""
    rows: list[dict[str, Any]] = []
    for key in dict.fromkeys(key for run in runs for key in run.config if key != "run_dir"):
        values = [repr(run.config[key]) for run in runs if key in run.config]
        decisive = key.partition(".")[0] not in OPERATIONAL or (key == "nproc" and not _all_exact(runs))
        varies = len(set(values)) > 1
        if varies or (decisive and len(values) < len(runs)):
            cells = [_spell_setting(run.config[key]) if key in run.config else None for run in runs]
            rows.append({"key": key, "cells": cells, "decisive": decisive, "varies": varies})
    return sorted(rows, key=lambda row: (not row["decisive"], not row["varies"]))


def _all_exact(runs: list[Entry]) -> bool:
    return all(run.about.guarantee == "exact" for run in runs)


def _labels(runs: list[Entry]) -> list[str]:
    """A sweep's runs share a name, so it is followed by the settings that tell them apart, or else by the id."""
    names = {run.about.name for run in runs}
    telling = {name: _config_differences([run for run in runs if run.about.name == name]) for name in names}
    labels = []
    for run in runs:
        keys = [row["key"] for row in telling[run.about.name] if row["decisive"] and row["key"] in run.config]
        settings = [f"{key}={shorten(spell(run.config[key]), 16)}" for key in keys[:3]]
        labels.append(" ".join([shorten(run.about.name, 40), *settings]))
    counts = Counter(labels)
    return [f"{label} {run.about.id}" if counts[label] > 1 else label for label, run in zip(labels, runs, strict=True)]


def _twins(runs: list[Entry]) -> list[int | None]:
    """For each run, the number of an earlier one with the same digest. Its curves lie on top of that one's."""
    digests = [run.about.digest for run in runs]
    return [
        digests.index(digest) if digest and digest in digests[:number] else None
        for number, digest in enumerate(digests)
    ]


def _spell_setting(value: Any) -> str:
    return shorten(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False), 2000)
