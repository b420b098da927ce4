"""Print `toolkit show`."""

import argparse
import shlex

from toolkit.cli.terminal import say_table
from toolkit.errors import abbreviate
from toolkit.record.find import find_run
from toolkit.record.summary import Summary, reading
from toolkit.record.values import spell_metric, spell_seconds, strict_json


def print_run(options: argparse.Namespace) -> None:
    summary = Summary.read(find_run(options.run))
    if options.json:
        print(strict_json(summary.full_json()))
        return
    with reading(summary.folder):
        lines = _summary_lines(summary)
    say_table([(label, str(text)) for label, text in lines])


def _summary_lines(summary: Summary) -> list[tuple[str, object]]:
    steps, best = summary.checkpoints, summary.best_checkpoint
    lines = [(key, getattr(summary, key)) for key in ("name", "id", "path", "status", "step", "guarantee")]
    lines += [("", summary.guarantee_reason)] if summary.guarantee_reason else []
    lines += [("arithmetic", "portable, for any processor")] if summary.arithmetic == "portable" else []
    lines += [("doubt", text) for text in summary.doubts]
    lines += [("needs one rank", text) for text in summary.needs_one_rank]
    lines += [("verified", f"{each.time[:19]}Z, {each}") for each in summary.verified]
    if summary.tags:
        lines.append(("tags", ", ".join(summary.tags)))
    lines += [("" if index else "lineage", line) for index, line in enumerate(summary.describe_lineage())]
    if summary.outputs is not None and not steps:
        lines.append(("digest", f"{summary.digest} (outputs.json)"))
        lines.append(("outputs", abbreviate(summary.outputs) or "none"))
    if steps:
        lines.append(("digest", f"{summary.digest} (step {steps[-1]})"))
        lines.append(("checkpoints", ", ".join(f"{step} (best)" if step == best else str(step) for step in steps)))
    if summary.best:
        lines.append(("main metric" if summary.best.is_latest else "best", summary.best))
    lines += summary.describe_performance().items()
    lines += [(key, spell_metric(value)) for key, value in summary.latest.items()]
    for number, (attempt, seconds) in enumerate(zip(summary.attempts, summary.durations, strict=True), 1):
        took = "" if seconds is None else f", {spell_seconds(seconds)}"
        where = f"{attempt.user}@{attempt.host}, nproc={attempt.nproc} ({attempt.device})"
        lines.append((f"attempt {number}", f"{attempt.started[:19]}Z, from step {attempt.from_step}, {where}{took}"))
        notes = [f"extended {key} from {old} to {new}" for key, (old, new) in attempt.extended.items()]
        notes += [f"changed {change}" for change in attempt.changes]
        notes += [f"moved, {move}" for move in attempt.moved]
        lines += [("", note) for note in (shlex.join(attempt.command), *notes, attempt.error) if note]
    return lines
