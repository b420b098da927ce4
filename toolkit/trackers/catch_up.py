"""Bring the trackers of a run that has ended up to date, without training."""

from dataclasses import replace

from toolkit.config.secrets.hiding import Secrets
from toolkit.config.toolkit_keys import WandbMode
from toolkit.errors import ToolkitError
from toolkit.launcher.console import Console
from toolkit.record.folder import RunFolder
from toolkit.trackers.mirrors import Mirrors, require_trackers


def catch_up(folder: RunFolder, wandb_mode: WandbMode | None) -> bool:
    """`wandb_mode` stands in for the run's own, this once. Returns whether every tracker now has all of the run."""
    keys = folder.read_keys()
    if wandb_mode:
        keys = replace(keys, wandb=replace(keys.wandb, mode=wandb_mode))
    require_trackers(keys)
    if not folder.metrics.exists():
        raise ToolkitError(f"{folder.path} has no metrics.jsonl, so there is nothing to mirror. Train the run first.")
    with folder.owned():
        console = Console("plain", folder.logs / "launcher.log")
        with Mirrors(folder, keys, Secrets.find({}), console) as mirrors:
            pass
    return mirrors.are_complete()
