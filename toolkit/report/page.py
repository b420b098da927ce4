"""Put the page together, and write it."""

import base64
import hashlib
import os
import shlex
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

import toolkit
from toolkit.errors import ToolkitError
from toolkit.record.folder import RunFolder
from toolkit.record.summary import reading
from toolkit.record.values import shorten, spell_metric, spell_seconds
from toolkit.report.comparison import compare, spell_setting
from toolkit.report.entry import Entry, read_entry
from toolkit.report.experiments import by_experiment, heading_of

_MARK = b'<meta name="generator" content="toolkit report'


def write_report(folders: list[RunFolder], path: Path, title: str | None, most_pictures: int, together: bool) -> None:
    if most_pictures < 0:
        raise ToolkitError(f"--pictures is {most_pictures}, but must be a whole number from 0 up.")
    _require_free(path)
    unique = {folder.path.resolve(): folder for folder in folders}
    runs = [read_entry(folder, most_pictures) for folder in unique.values()]
    with reading(*unique.values()):
        page = _render([runs] if together else by_experiment(runs), title)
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


def _render(experiments: list[list[Entry]], title: str | None) -> str:
    loader = PackageLoader("toolkit.report", ".")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(metric=spell_metric, setting=spell_setting, command=shlex.join, shorten=shorten)
    environment.filters.update(seconds=spell_seconds)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    style, script = (loader.get_source(environment, name)[0] for name in ("page.css", "page.js"))
    title, is_alone = title or _title([run for runs in experiments for run in runs]), len(experiments) == 1
    headings = [title] if is_alone else [heading_of(runs, experiments) for runs in experiments]
    parts = [
        environment.get_template("comparison.html.jinja").render(
            compare(runs), heading=heading, is_alone=is_alone, prefix="" if is_alone else f"experiment-{number}-"
        )
        for number, (runs, heading) in enumerate(zip(experiments, headings, strict=True), 1)
    ]
    return environment.get_template("page.html.jinja").render(
        title=title,
        version=toolkit.__version__,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        headings=headings,
        parts=parts,
    )


def _title(runs: list[Entry]) -> str:
    names = {run.about.name for run in runs}
    if len(runs) == 1:
        return names.pop()
    return f"{len(runs)} runs of {names.pop()}" if len(names) == 1 else f"{len(runs)} runs"
