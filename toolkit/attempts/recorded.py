"""The experiment that a run folder holds, and how today differs from it."""

import json
from pathlib import Path
from typing import Any

from toolkit.config.compose import Experiment, compose
from toolkit.config.keys import data_root, is_script
from toolkit.errors import ToolkitError
from toolkit.record.files import read_json
from toolkit.record.folder import Manifest, RunFolder
from toolkit.record.provenance.data import DataHashes
from toolkit.record.provenance.drift import machine_changes

Differences = dict[str, tuple[Any, Any]]


def recorded_experiment(folder: RunFolder, overrides: list[str]) -> Experiment:
    """The run's config with `overrides` applied, and its secrets read from the environment again."""
    folder.read_manifest()  # a newer format is refused as such, not for its unknown keys
    if is_script(folder.read_config()):
        raise ToolkitError(
            f"{folder.path} is a recorded script, which has no checkpoints of ours. Try toolkit reproduce."
        )
    recorded_dir = folder.read_config().get("run_dir")
    experiment = compose(str(folder.hparams), overrides)
    if experiment.config["run_dir"] is not None:
        raise ToolkitError(f"run_dir cannot be changed here. To go on in another place, copy {folder.path} there.")
    experiment.config["run_dir"] = recorded_dir
    root = data_root(experiment.config)
    # The ranks work in the run's project, but a typed path counts from where it was typed.
    if root and root != data_root(folder.read_config()) and working_folder(folder.read_manifest()) != Path.cwd():
        experiment.config["data"]["root"] = str(Path(root).absolute())
    return experiment


def working_folder(manifest: Manifest) -> Path:
    """Where the run first worked, or the present folder if that place is gone."""
    return Path(manifest.project) if Path(manifest.project).is_dir() else Path.cwd()


def describe_differences(changed: Differences) -> list[str]:
    spelt = {key: [json.dumps(value, ensure_ascii=False) for value in pair] for key, pair in changed.items()}
    return [f"{key}: was {old}, is {new}" for key, (old, new) in spelt.items()]


def outside_changes(
    folder: RunFolder, recorded: dict[str, Any], machine: dict[str, Any], data: DataHashes, resuming: bool = False
) -> list[str]:
    imported = read_json(folder.imports) if folder.imports.exists() else []
    return machine_changes(recorded, machine, imported) + data.changes(resuming)
