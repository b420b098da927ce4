"""The experiment that a run folder holds, and how today differs from it."""

import json
from pathlib import Path
from typing import Any

from toolkit.config.compose import Experiment, compose
from toolkit.config.keys import BRANCH_DIGEST, INIT_DIGEST, INIT_KEY, Config, data_root
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.errors import ToolkitError
from toolkit.record.fetching import fetch
from toolkit.record.files import read_json
from toolkit.record.find import known_as
from toolkit.record.folder import Manifest, RunFolder
from toolkit.record.provenance.data import DataHashes
from toolkit.record.provenance.drift import machine_changes
from toolkit.record.provenance.moves import moves
from toolkit.record.provenance.schema import Provenance, read_provenance

Differences = dict[str, tuple[Any, Any]]


def recorded_experiment(folder: RunFolder, overrides: list[str], for_new_run: bool = False) -> Experiment:
    """The run's config with `overrides` applied, and its secrets read from the environment again."""
    manifest = folder.read_manifest()  # a newer format is refused as such, not for its unknown keys
    recorded = folder.read_config()
    if (before := toolkit_keys(recorded)).is_script:
        raise ToolkitError(
            f"{known_as(folder)} is a recorded script, which has no checkpoints of ours. Try toolkit reproduce."
        )
    fetch(folder.cfgs)
    experiment = compose(str(folder.hparams), overrides, format_version=manifest.format_version)
    now = toolkit_keys(experiment.config)
    if not for_new_run:
        if now.run_dir is not None:
            way = f"use toolkit branch {folder.url} run_dir=..." if folder.url else f"copy {folder.path} there."
            raise ToolkitError(f"run_dir cannot be changed here. To go on in another place, {way}")
        experiment.config["run_dir"] = before.run_dir
    # Where it has a value and no digest, `init_from` is the experiment's own key.
    is_ours = before.init_digest or (for_new_run and before.init_from is None)
    changes = {
        INIT_DIGEST: now.init_digest != before.init_digest,
        BRANCH_DIGEST: now.branch_digest != before.branch_digest,
        INIT_KEY: is_ours and now.init_from != before.init_from,
    }
    for key, is_changed in changes.items():
        if is_changed:
            raise ToolkitError(
                f"{key} cannot be changed here. To start from other weights: toolkit train EXP {INIT_KEY}=RUN"
            )
    root = data_root(experiment.config)
    # The ranks work in the run's project, but a typed path counts from where it was typed.
    if root and root != data_root(recorded) and working_folder(manifest) != Path.cwd():
        experiment.config["data"]["root"] = str(Path(root).absolute())
    return experiment


def working_folder(manifest: Manifest) -> Path:
    """Where the run first worked, or the present folder if that place is gone."""
    return Path(manifest.project) if Path(manifest.project).is_dir() else Path.cwd()


def on_allowed_ranks(config: Config, manifest: Manifest) -> Config:
    """`config`, with one rank if several would stop the run and the user has named no number."""
    return config | {"nproc": 1} if manifest.needs_one_rank and toolkit_keys(config).nproc == "auto" else config


def describe_need_of_one_rank(manifest: Manifest) -> str:
    return "\n".join(["Using one rank, since the run would be stopped on several:", *manifest.needs_one_rank])


def describe_differences(changed: Differences) -> list[str]:
    spelt = {key: [json.dumps(value, ensure_ascii=False) for value in pair] for key, pair in changed.items()}
    return [f"{key}: was {old}, is {new}" for key, (old, new) in spelt.items()]


def outside_changes(
    folder: RunFolder, recorded: Provenance, machine: Provenance, data: DataHashes, resuming: bool = False
) -> list[str]:
    return changes_to_machine(folder, recorded, machine) + data.changes(resuming)


def changes_to_machine(folder: RunFolder, recorded: Provenance, machine: Provenance) -> list[str]:
    return machine_changes(recorded, machine, _imported(folder))


def moves_since(folder: RunFolder, attempt: int, machine: Provenance) -> list[str]:
    """How `machine` differs from that of an attempt of a portable run. Attempts count from 1."""
    return moves(read_provenance(folder, attempt), machine, _imported(folder))


def _imported(folder: RunFolder) -> list[str]:
    return list(read_json(folder.imports)) if folder.imports.exists() else []
