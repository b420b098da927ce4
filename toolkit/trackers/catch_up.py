"""Bring the trackers of a run that has ended up to date, without training."""

from toolkit.config.secrets.hiding import Secrets
from toolkit.errors import ToolkitError
from toolkit.launcher.console import Console
from toolkit.record.folder import RunFolder
from toolkit.trackers.mirrors import Mirrors, require_trackers


def catch_up(folder: RunFolder, wandb_mode: str | None) -> bool:
    """`wandb_mode` stands in for the run's own, this once. Returns whether every tracker now has all of the run."""
    folder.read_manifest()
    config = folder.read_config()
    if wandb_mode:
        config["wandb"] = config.get("wandb", {}) | {"mode": wandb_mode}
    require_trackers(config)
    if not folder.metrics.exists():
        raise ToolkitError(f"{folder.path} has no metrics.jsonl, so there is nothing to mirror. Train the run first.")
    console = Console("plain", folder.logs / "launcher.log")
    with folder.owned(), Mirrors(folder, config, Secrets.find({}), console) as mirrors:
        pass
    return mirrors.are_complete()
