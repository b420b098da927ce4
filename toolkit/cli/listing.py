"""Print `toolkit ls`."""

import argparse
import sys
from datetime import datetime
from pathlib import Path

from toolkit.cli.terminal import say, say_table
from toolkit.config.paths import Place, typed_place
from toolkit.config.toolkit_keys import OPERATIONAL
from toolkit.errors import ToolkitError
from toolkit.record.find import RUNS
from toolkit.record.listing import (
    ABSENT,
    BEST,
    BEST_STEP,
    Condition,
    Listed,
    list_runs,
    main_metric_of,
    require_known,
    sort_runs,
)
from toolkit.record.values import shorten, spell_metric, strict_json

_MOST_SETTINGS, _WIDEST_CELL = 3, 32
_ALWAYS_SHOWN = ("id", "name", "status", "step", "created", "path")


def print_runs(options: argparse.Namespace) -> None:
    conditions = [Condition.parse(text) for text in options.where]
    if options.limit is not None and options.limit < 1:
        raise ToolkitError(f"--limit is {options.limit}, but must be a whole number from 1 up.")
    roots = _roots(options.folders)
    runs = list_runs(roots)
    asked = [each.key for each in conditions]
    require_known([*asked, *options.column, *filter(None, [options.sort])], runs)
    chosen = [
        run
        for run in runs
        if (not options.status or run.status in options.status)
        and set(options.tag) <= set(run.tags)
        and all(each.holds(run) for each in conditions)
    ]
    if options.sort or options.descending:
        chosen = sort_runs(chosen, options.sort or "created", options.descending)[: options.limit]
    elif options.limit:
        chosen = chosen[-options.limit :]
    if options.json:
        print(strict_json([run.as_json() for run in chosen]))
    elif chosen:
        _print_table(chosen, _columns(chosen, options, asked))
    else:
        places = ", ".join(map(str, roots))
        say(f"None of the {len(runs)} runs under {places} matches." if runs else f"No runs under {places}.", sys.stderr)
    for run in runs:
        if run.error:
            say(f"warning: {run.error}", sys.stderr)


def _roots(names: list[str]) -> list[Place]:
    roots = [typed_place(name) for name in names]
    for root in roots:
        if isinstance(root, Path) and not root.exists():
            advice = f"To filter, write --where '{root}'." if "=" in str(root) else "Give a folder that holds runs."
            raise ToolkitError(f"'{root}' is not a folder. {advice}")
    return roots or [RUNS]


def _columns(runs: list[Listed], options: argparse.Namespace, asked: list[str]) -> dict[str, str]:
    """Each column's heading and key. Unless told, they are the settings that vary and the main metric."""
    metrics = {name for run in runs for name in run.metrics}
    keys, main = list(options.column), main_metric_of(runs)
    if not keys:
        varying = [key for key in _varying_settings(runs) if key not in asked][:_MOST_SETTINGS]
        keys = [f"config.{key}" if key in metrics or key in _ALWAYS_SHOWN else key for key in varying] + asked
    columns = {key: key for key in keys if key not in _ALWAYS_SHOWN}
    shows_main = not options.column and options.sort in (None, BEST, main)
    for name in filter(None, [main if shows_main else None, options.sort]):
        if name not in _ALWAYS_SHOWN:
            key = f"metrics.{name}" if name in metrics else name
            is_setting_too = any(name in run.flat_config for run in runs)
            columns[key if is_setting_too else name] = key
    bests = {run.best.metric for run in runs if run.best and not run.best.is_latest}
    if (bests and shows_main) or options.sort in bests:
        columns |= {BEST: BEST, BEST_STEP: BEST_STEP}
    return columns


def _varying_settings(runs: list[Listed]) -> list[str]:
    """Those that most runs have come first."""
    values: dict[str, list[str]] = {}
    for run in runs:
        for key, value in run.flat_config.items():
            values.setdefault(key, []).append(repr(value))
    varying = [
        key for key in values if key.partition(".")[0] not in {*OPERATIONAL, "entry"} and len({*values[key]}) > 1
    ]
    return sorted(varying, key=lambda key: -len(values[key]))


def _print_table(runs: list[Listed], columns: dict[str, str]) -> None:
    tagged, main = any(run.tags for run in runs), main_metric_of(runs)
    own = ["id", "name", "status", "step"]
    # These two have a column once a doubt or a replay gives them something to say.
    news = {
        "guarantee": any(run.summary and run.summary.guarantee_reason for run in runs),
        "verified": any(run.own_value("verified") for run in runs),
    }
    own += [key for key in news if news[key] and key not in columns]
    table = [[*own, *columns, *["tags"] * tagged, "created", "path"]]
    for run in runs:
        values = [_latest_finding(run) if key == "verified" else run.own_value(key) for key in own]
        values = [ABSENT if value is None else value for value in values]
        values += [_cell(run, key, main) for key in columns.values()]
        values += [",".join(run.tags) or ABSENT] * tagged
        cells = ["-" if value is ABSENT else shorten(spell_metric(value), _WIDEST_CELL) for value in values]
        table.append([*cells, _local_time(run.own_value("created")), str(run.path)])
    say_table(table, to_the_right={3})


def _latest_finding(run: Listed) -> str | None:
    """With what was not as recorded, or a replay on other data would seem to speak against the run."""
    if not (run.summary and run.summary.verified):
        return None
    finding = run.summary.verified[-1]
    return finding.outcome + (f" (other {', '.join(finding.not_as_recorded)})" if finding.not_as_recorded else "")


def _cell(run: Listed, key: str, main: str | None) -> object:
    value = run.value(key)
    if key not in (BEST, BEST_STEP) or key in run.metrics or key in run.flat_config:
        return value
    if run.best and key == BEST and (run.best.is_latest or run.best.metric != main):
        return f"{spell_metric(value)} ({'latest ' * run.best.is_latest}{run.best.metric})"
    return value if run.best else ABSENT


def _local_time(created: str | None) -> str:
    try:
        return datetime.fromisoformat(created or "").astimezone().strftime("%Y-%m-%d %H:%M")
    except ValueError:
        return "-"
