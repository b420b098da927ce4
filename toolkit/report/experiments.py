"""Tell which runs belong to one experiment, since it would mislead to rank or chart others with them."""

from pathlib import Path

from toolkit.errors import abbreviate
from toolkit.record.provenance.source import CELLS_MODULE
from toolkit.record.values import shorten
from toolkit.report.entry import Entry


def by_experiment(runs: list[Entry]) -> list[list[Entry]]:
    """Each in the order in which it was named."""
    numbers = list(range(len(runs)))
    for later, run in enumerate(runs):
        joined = {numbers[earlier] for earlier in range(later) if _are_related(runs[earlier], run)} | {later}
        numbers = [min(joined) if each in joined else each for each in numbers]
    return [[run for run, own in zip(runs, numbers, strict=True) if own == each] for each in sorted(set(numbers))]


def heading_of(runs: list[Entry], experiments: list[list[Entry]]) -> str:
    """The names of its configs, and its function if another experiment has those names too."""
    names = _names(runs)
    is_taken = any(other is not runs and _names(other) == names for other in experiments)
    return f"{names} ({_function(runs[0]) or Path(runs[0].project).name})" if is_taken else names


def _are_related(a: Entry, b: Entry) -> bool:
    """Many projects have a `train.main`, and one project may lie in several places. Scripts go by their names."""
    share_a_project = a.project == b.project and _function(a) is not None
    return _function(a) == _function(b) and (a.about.name == b.about.name or share_a_project)


def _function(run: Entry) -> str | None:
    """None for a recorded script, and for a notebook, whose cells all become the same module."""
    entry = run.function
    return entry.replace(".py:", ".") if entry and not entry.startswith(f"{CELLS_MODULE}.") else None


def _names(runs: list[Entry]) -> str:
    return abbreviate(dict.fromkeys(shorten(run.about.name, 40) for run in runs), 3)
