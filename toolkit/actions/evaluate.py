"""Restore a checkpoint and run what follows the experiment's loop. The run's own files stay as they are."""

import itertools
from pathlib import Path

from toolkit.actions.attempt import Ended
from toolkit.actions.resume import changes_to_copy, outside_changes, recorded_experiment, working_folder
from toolkit.launcher.console import Console, format_metrics
from toolkit.launcher.job import Job
from toolkit.launcher.placement import place, rank_environment
from toolkit.launcher.supervisor import supervise
from toolkit.record import provenance
from toolkit.record.data import DataHashes
from toolkit.record.files import read_json, write_json
from toolkit.record.folder import FINISHED, RunFolder
from toolkit.record.metrics import rows
from toolkit.record.source import copies_by_base


def evaluate(folder: RunFolder, mode: str, which: str, overrides: list[str]) -> Ended:
    """`mode` is `eval` or `predict`. Each call writes to a new folder under the run's output/."""
    manifest, experiment = folder.read_manifest(), recorded_experiment(folder, overrides)
    config, project = experiment.config, working_folder(manifest)
    checkpoint = folder.checkpoints.choose(which, config["checkpoint"], print)
    recorded = read_json(folder.provenance(len(manifest.attempts)))
    device, nproc = place(config)
    environment = rank_environment(config, recorded["environment"])
    output = _new_folder(folder.output / f"{mode}-step{checkpoint.step}")
    write_json(output / "hparams.json", config)
    console = Console(config["console"], output / "launcher.log")
    console.say(f"Restoring step {checkpoint.step} of {folder.path}")
    machine = provenance.collect(project, device, environment)
    data = DataHashes(folder, config, project)
    for change in outside_changes(folder, recorded, machine, data) + changes_to_copy(folder):
        console.say(f"Not as in training: {change}")
    job = Job(
        mode=mode,
        config=config,
        run_dir=str(folder.path.absolute()),
        output_dir=str(output.absolute()),
        log_dir=str(output.absolute()),
        project=str(project),
        source_copies=copies_by_base(folder, project),
        device=device,
        world_size=nproc,
        from_step=checkpoint.step,
    )
    outcome = supervise(job, environment, experiment.secrets, console)
    if outcome.status == FINISHED:
        logged = [format_metrics(row) for row in rows(output / "metrics.jsonl")]
        console.say(logged[-1] if logged else "The experiment logged nothing after its run.steps loop.")
        console.say(f"Output: {output}")
    return Ended(folder, outcome)


def _new_folder(wanted: Path) -> Path:
    for number in itertools.count(1):
        path = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path
