"""The commands that only read records."""

import argparse
import json
import shlex
from typing import Any

from toolkit.cli.arguments import Commands, add_command, add_run


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "show", _show, "show a run's status, digest and latest metrics")
    add_run(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _show(options: argparse.Namespace) -> int:
    from toolkit.record.find import find_run
    from toolkit.record.summary import summarize

    summary = summarize(find_run(options.run))
    if options.json:
        print(json.dumps(summary, indent=2))
        return 0
    lines = _summary_lines(summary)
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        print(f"{label:{width}}  {text}")
    return 0


def _summary_lines(summary: dict[str, Any]) -> list[tuple[str, Any]]:
    steps, best = summary["checkpoints"], summary["best_checkpoint"]
    lines = [(key, summary[key]) for key in ("name", "id", "path", "status", "step", "guarantee")]
    if steps:
        lines.append(("digest", f"{summary['digest']} (step {steps[-1]})"))
        lines.append(("checkpoints", ", ".join(f"{step} (best)" if step == best else str(step) for step in steps)))
    lines += [(key, f"{value:.6g}" if isinstance(value, float) else value) for key, value in summary["metrics"].items()]
    for number, attempt in enumerate(summary["attempts"], 1):
        where = f"{attempt['user']}@{attempt['host']}, nproc={attempt['nproc']} ({attempt['device']})"
        lines.append((f"attempt {number}", f"{attempt['started'][:19]}Z, from step {attempt['from_step']}, {where}"))
        notes = [f"extended {key} from {old} to {new}" for key, (old, new) in attempt["extended"].items()]
        notes += [f"changed {change}" for change in attempt["changes"]]
        lines += [("", note) for note in (shlex.join(attempt["command"]), *notes, attempt["error"]) if note]
    return lines
