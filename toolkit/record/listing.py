"""Many runs at once: read them, filter them and sort them."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from toolkit.config.keys import Config, flatten
from toolkit.config.paths import Place
from toolkit.errors import ToolkitError, did_you_mean
from toolkit.record.best import Best, main_metric
from toolkit.record.find import known_as, runs_at_or_under
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row
from toolkit.record.summary import Summary
from toolkit.record.values import as_number, spell

DAMAGED = "damaged"
ABSENT: Any = object()
_OWN_KEYS = ("id", "name", "path", "created", "status", "step", "guarantee", "digest", "verified")
BEST, BEST_STEP = "best", "best_step"
_CONFIG, _METRICS = "config.", "metrics."
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}


@dataclass(frozen=True)
class Listed:
    """A line of the list: a run's summary, or else the reason why it has none."""

    path: Place
    summary: Summary | None
    flat_config: Config
    best: Best | None = None
    error: str | None = None

    @property
    def status(self) -> str:
        return self.summary.status if self.summary else DAMAGED

    @property
    def tags(self) -> tuple[str, ...]:
        return self.summary.tags if self.summary else ()

    @property
    def metrics(self) -> Row:
        return self.summary.latest_as_stored if self.summary else {}

    def own_value(self, key: str) -> Any:
        """One of the record's own fields, such as `id`. A damaged run has None for most."""
        if key == "path":
            return str(self.path)
        if key == "verified" and self.summary:
            return self.summary.verified[-1].outcome if self.summary.verified else None
        return getattr(self.summary, key) if self.summary else {"name": self.path.name, "status": DAMAGED}.get(key)

    def as_json(self) -> dict[str, Any]:
        if self.summary:
            return self.summary.brief_json() | {"config": self.summary.config}
        own = {key: self.own_value(key) for key in _OWN_KEYS}
        return own | {"verified": [], "tags": [], "metrics": {}, "best": None, "error": self.error, "config": {}}

    def value(self, key: str, metrics_first: bool = False) -> Any:
        """`lr` may be both a setting and a metric: `config.lr` and `metrics.lr` leave no doubt."""
        places = [(_CONFIG, self.flat_config), (_METRICS, self.metrics)]
        for prefix, values in places:
            if key.startswith(prefix) and key.removeprefix(prefix) in values:
                return values[key.removeprefix(prefix)]
        for _, values in reversed(places) if metrics_first else places:
            if key in values:
                return values[key]
        if key in (BEST, BEST_STEP):
            return None if self.best is None else self.best.value if key == BEST else self.best.step
        return self.own_value(key) if key in _OWN_KEYS else ABSENT


@dataclass(frozen=True)
class Condition:
    key: str
    relation: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = re.fullmatch(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==?|<|>)\s*(.*?)\s*", text, re.DOTALL)
        if not parts:
            raise ToolkitError(
                f"'{text}' is not a condition. Write a key, one of = != < <= > >=, and a value, such as lr=1e-3."
            )
        return cls(*parts.groups())

    def holds(self, run: Listed) -> bool:
        value = run.value(self.key)
        if value is ABSENT:
            return False
        if self.relation not in _ORDERS:
            return self._equals(value) == (self.relation != "!=")
        number, bound = as_number(value), _parse_number(self.wanted)
        if number is not None and bound is None:
            raise ToolkitError(f"'{self.key}' is a number, but '{self.wanted}' is not. Compare it with a number.")
        if number is not None:
            return _ORDERS[self.relation](number, bound)
        return isinstance(value, str) and _ORDERS[self.relation](value, self.wanted)

    def _equals(self, value: Any) -> bool:
        if isinstance(value, str):
            return value == self.wanted or fnmatchcase(value, self.wanted)
        if isinstance(value, list):
            return _bare(json.dumps(value, ensure_ascii=False)) == _bare(self.wanted)
        is_number = type(value) in (int, float)
        return value == _parse_number(self.wanted) if is_number else spell(value) == self.wanted.lower()


def list_runs(roots: Iterable[Place]) -> list[Listed]:
    """Oldest first. A run that cannot be read is listed as damaged, with the reason."""
    return sorted(map(_read, runs_at_or_under(roots)), key=lambda run: run.summary.created if run.summary else "")


def require_known(keys: Iterable[str], runs: list[Listed]) -> None:
    for key in keys:
        if runs and all(run.value(key) is ABSENT for run in runs):
            known = {name for run in runs for name in (*run.flat_config, *run.metrics, *_OWN_KEYS, BEST, BEST_STEP)}
            raise ToolkitError(
                f"No run has a metric or config key '{key}'.{did_you_mean(key, known)} "
                "toolkit ls --json shows what each run has."
            )


def main_metric_of(runs: list[Listed]) -> str | None:
    return main_metric((run.best, run.metrics) for run in runs)


def sort_runs(runs: list[Listed], key: str, descending: bool) -> list[Listed]:
    """Runs without a value, or with NaN, come last in either direction. A main metric counts by its best value."""
    if key == BEST and not any(key in run.metrics or key in run.flat_config for run in runs):
        main = main_metric_of(runs)
        rated = sorted(((run.best.rank(main), run) for run in runs if run.best), key=lambda pair: pair[0])
        return [run for _, run in (rated[::-1] if descending else rated)] + [run for run in runs if not run.best]
    ranked, rest = [], []
    for run in runs:
        value = run.best.value if run.best and run.best.metric == key else run.value(key, metrics_first=True)
        number = as_number(value)
        if value is ABSENT or value is None or (number is not None and math.isnan(number)):
            rest.append(run)
        else:
            ranked.append(((number is None, spell(value) if number is None else number), run))
    return [run for _, run in sorted(ranked, key=lambda pair: pair[0], reverse=descending)] + rest


def _read(folder: RunFolder) -> Listed:
    try:
        summary = Summary.read(folder)
        return Listed(summary.path, summary, flatten(summary.config), summary.best)
    except (ToolkitError, OSError) as error:
        return Listed(known_as(folder), None, {}, error=str(error))


def _parse_number(text: str) -> float | None:
    for kind in (int, float):  # a 64-bit seed does not fit a float
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def _bare(text: str) -> str:
    return re.sub(r"[\s'\"]", "", text)
