"""What `toolkit show` says about a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from toolkit.config.keys import Config
from toolkit.errors import ToolkitError
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.files import read_json, sha256_of
from toolkit.record.folder import Manifest, RunFolder
from toolkit.record.latest import latest_metrics


def summarize(folder: RunFolder) -> dict[str, Any]:
    with reading(folder):
        manifest, config = folder.read_manifest(), folder.read_config()
        stored = [each for each in folder.checkpoints.newest_first() if each.index]
        best = folder.checkpoints.best_first(config["checkpoint"]) if "checkpoint" in config else []
        return outline(folder, manifest, config, stored[0] if stored else None) | {
            "checkpoints": [each.step for each in reversed(stored)],
            "best_checkpoint": best[0].step if best else None,
            "outputs": recorded_outputs(folder),
            "attempts": [asdict(attempt) for attempt in manifest.attempts],
        }


def outline(folder: RunFolder, manifest: Manifest, config: Config, newest: Checkpoint | None) -> dict[str, Any]:
    """The part of a summary that is cheap enough for a list of many runs."""
    latest = latest_metrics(folder.metrics, newest.index["latest"] if newest else {})
    return {
        "id": str(manifest.id),
        "name": str(manifest.name),
        "path": str(folder.path),
        "created": str(manifest.created),
        "status": str(folder.status(manifest)),
        "step": latest.pop("step", 0),
        "fingerprint": latest.pop("fingerprint", None),
        "digest": newest.index["digest"] if newest else _digest_of_outputs(folder),
        "guarantee": manifest.guarantee,
        "tags": list(dict.fromkeys(map(str, [*config.get("tags", []), *config.get("wandb", {}).get("tags", [])]))),
        "metrics": latest,
    }


def recorded_outputs(folder: RunFolder) -> dict[str, str] | None:
    """The SHA-256 of each file that an unmodified script wrote. None for other runs."""
    return dict(read_json(folder.outputs)) if folder.outputs.exists() else None


@contextmanager
def reading(*folders: RunFolder) -> Iterator[None]:
    """A file that parses may still have been edited out of shape."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        paths = " or ".join(str(folder.path) for folder in folders)
        raise ToolkitError(f"The record in {paths} is damaged ({error!r}). Restore it from a copy.") from None


def _digest_of_outputs(folder: RunFolder) -> str | None:
    return sha256_of(folder.outputs) if folder.outputs.exists() else None
