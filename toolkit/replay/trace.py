"""Compare the operations of two reruns of one step, as toolkit/replay/in_rank/tracing.py wrote them."""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Any


def trace_path(logs: Path, rank: int) -> Path:
    return logs / f"trace{rank}.jsonl"


def explain_traces(first_logs: Path, second_logs: Path, are_whole: bool = True) -> list[str]:
    """The first operation whose output differs, and the calls that may be to blame. Empty if none differs.

    Where one rank fails, the others' traces end wherever they happen to be, so they are not whole.
    """
    found = []
    for path in sorted(first_logs.glob("trace*.jsonl")):
        first, second = (_read(logs / path.name) for logs in (first_logs, second_logs))
        operations = ([entry for entry in trace if "operation" in entry] for trace in (first, second))
        pairs = zip_longest(*operations) if are_whole else zip(*operations, strict=False)
        for position, (one, other) in enumerate(pairs):
            if one != other:
                found.append((position, one or other, other or one, [entry for entry in first if "suspect" in entry]))
                break
    if not found:
        return []
    # Once one rank has gone astray the others follow, but only at the sum, which no user's line makes.
    _, one, other, suspects = min(found, key=lambda each: (each[1]["shared"], each[0]))
    if one["operation"] == other["operation"]:
        lines = [f"The first operation whose output differs is {one['operation']}, in {one['phase']}:", _where(one)]
    else:
        lines = [f"The reruns took different paths in {one['phase']}:", _where(one), _where(other)]
    for suspect in suspects[:10]:
        lines += [f"A likely cause, since it {suspect['suspect']}:", _where(suspect)]
    return lines


def _read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _where(entry: dict[str, Any]) -> str:
    return f"  {entry['place']}: {entry['code']}"
