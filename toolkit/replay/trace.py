"""Compare the operations of two reruns of one step, as toolkit/replay/in_rank/tracing.py wrote them."""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Any


def trace_path(logs: Path, rank: int) -> Path:
    return logs / f"trace{rank}.jsonl"


def first_other_operation(first_logs: Path, second_logs: Path, are_whole: bool) -> list[str]:
    """The first operation whose output differs. Empty if none does.

    The traces of reruns that failed, or left the record in an earlier step, are not whole.
    """
    found = []
    for path in sorted(first_logs.glob("trace*.jsonl")):
        operations = (_read(logs / path.name, "operation") for logs in (first_logs, second_logs))
        pairs = zip_longest(*operations) if are_whole else zip(*operations, strict=False)
        for position, (one, other) in enumerate(pairs):
            if one != other:
                found.append((position, one or other, other or one))
                break
    if not found:
        return []
    # Once one rank has gone astray the others follow, but only at the sum, which no user's line makes.
    _, one, other = min(found, key=lambda each: (each[1]["shared"], each[0]))
    if one["operation"] == other["operation"]:
        return [f"The first operation whose output differs is {one['operation']}, in {one['phase']}:", _where(one)]
    return [f"The reruns took different paths in {one['phase']}:", _where(one), _where(other)]


def suspects(*logs: Path) -> list[str]:
    """The lines that read a clock or entropy, on any rank. They do so even in a step where that has no effect."""
    entries = (
        each for folder in logs for path in sorted(folder.glob("trace*.jsonl")) for each in _read(path, "suspect")
    )
    found = dict.fromkeys(f"A likely cause, since it {each['suspect']}:\n{_where(each)}" for each in entries)
    return list(found)[:10]


def _read(path: Path, kind: str) -> list[dict[str, Any]]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if kind in entry]


def _where(entry: dict[str, Any]) -> str:
    return f"  {entry['place']}: {entry['code']}"
