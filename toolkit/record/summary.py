"""What `toolkit show` says about a run."""

from dataclasses import asdict
from typing import Any

from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row, rows_backwards


def summarize(folder: RunFolder) -> dict[str, Any]:
    manifest, config = folder.read_manifest(), folder.read_config()
    stored = [each for each in folder.checkpoints.newest_first() if each.index]
    best = folder.checkpoints.best_first(config["checkpoint"])
    latest = latest_metrics(folder, stored[0].index["latest"] if stored else {})
    return {
        "id": manifest.id,
        "name": manifest.name,
        "path": str(folder.path),
        "created": manifest.created,
        "status": folder.status(manifest),
        "step": latest.pop("step", 0),
        "fingerprint": latest.pop("fingerprint", None),
        "digest": stored[0].index["digest"] if stored else None,
        "guarantee": manifest.guarantee,
        "metrics": latest,
        "checkpoints": [each.step for each in reversed(stored)],
        "best_checkpoint": best[0].step if best else None,
        "attempts": [asdict(attempt) for attempt in manifest.attempts],
    }


def latest_metrics(folder: RunFolder, at_checkpoint: Row) -> Row:
    """The latest value of each metric. A checkpoint holds those up to its step, so only later rows are read."""
    since: Row = {}
    for row, _, _ in rows_backwards(folder.metrics):
        if row["step"] < at_checkpoint.get("step", 0):
            break
        since = row | since
    return at_checkpoint | since
