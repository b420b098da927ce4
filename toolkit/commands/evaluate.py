"""Restore a checkpoint and run what follows the experiment's loop. The run's own files stay as they are."""

import contextlib
import itertools
import os
import re
from dataclasses import replace
from pathlib import Path

from toolkit.attempts.attempt import Ended, make_job
from toolkit.attempts.attempt_record import Start
from toolkit.attempts.recorded import on_allowed_ranks, outside_changes, recorded_experiment, working_folder
from toolkit.commands.rank_zero import on_rank_zero
from toolkit.commands.resume import mention_edits
from toolkit.config.compose import Experiment
from toolkit.config.keys import differences
from toolkit.launcher.cluster import joined
from toolkit.launcher.console import Console, format_metrics
from toolkit.launcher.placement import place, rank_environment
from toolkit.launcher.supervisor import Outcome
from toolkit.record.fetching import fetch_for_ranks
from toolkit.record.files import write_json
from toolkit.record.find import known_as, lasting_output
from toolkit.record.folder import FINISHED, RunFolder
from toolkit.record.integrity import changes_to_copy
from toolkit.record.metrics import rows
from toolkit.record.provenance import machine as provenance
from toolkit.record.provenance.data import DataHashes
from toolkit.record.provenance.schema import read_provenance
from toolkit.record.provenance.source import require_working_files


def evaluate(folder: RunFolder, mode: str, which: str, overrides: list[str], edited_source: bool = False) -> Ended:
    """`mode` is `eval` or `predict`. Each call writes to a new folder under `lasting_output`."""
    # The machine that evaluates need not have as many GPUs as the one that trained.
    experiment = recorded_experiment(folder, ["nproc=auto", *overrides])
    return on_rank_zero(experiment, None, lambda: _evaluate(folder, mode, which, experiment, edited_source))


def _evaluate(folder: RunFolder, mode: str, which: str, experiment: Experiment, edited_source: bool) -> Ended:
    manifest, config = folder.read_manifest(), experiment.config
    project = working_folder(manifest)
    if edited_source:
        require_working_files(experiment.keys.entry)
    fetch_for_ranks(folder.path)
    checkpoint = folder.checkpoints.choose(which, experiment.keys.checkpoint, print)
    recorded = read_provenance(folder)
    device, nproc = place(on_allowed_ranks(config, manifest), joined_size=joined.joined_size())
    environment = rank_environment(experiment.keys, recorded["environment"])
    output = _new_folder(lasting_output(folder) / f"{mode}-step{checkpoint.step}")
    write_json(output / "hparams.json", config)
    console = Console(experiment.keys.console, output / "launcher.log")
    console.say(f"Restoring step {checkpoint.step} of {known_as(folder)}")
    machine = provenance.collect(project, device, environment)
    data = DataHashes(folder, config, project)
    known = outside_changes(folder, recorded, machine, data) + changes_to_copy(folder)
    for change in known:
        console.say(f"Not as in training: {change}")
    job = make_job(mode, folder, manifest, experiment, Start(project, nproc, environment, machine, checkpoint), output)
    job = replace(job, has_other_inputs=bool(known or differences(folder.read_config(), config) or edited_source))
    if edited_source:
        console.say("Running the working files, not the record's copy.")
        job = replace(job, source_copies={})
    else:
        mention_edits(folder, experiment, project, f"The recorded copy runs; {mode} --edited-source runs the edits.")
    outcome = joined.launch_job(job, environment, experiment.secrets, console)
    for move in data.moved_branches():  # a download may only now have moved one
        if move not in known:
            console.say(f"Not as in training: {move}")
    if outcome.status == FINISHED:
        for row in rows(output / "metrics.jsonl"):
            console.say(format_metrics(row))
        if mode == "eval" and not any(rows(output / "metrics.jsonl")):
            console.say("The experiment logged nothing after its run.steps loop, which is where evaluation goes.")
        console.say(f"Output: {output}")
    return Ended(folder, _explain_missing_file(outcome, mode, output, folder.output))


def _explain_missing_file(outcome: Outcome, mode: str, output: Path, trained: Path) -> Outcome:
    """Name the remedy if the experiment failed on a path in `output` that only the training outputs have."""
    for rest in re.findall(rf"{re.escape(output.name)}/([^'\"\n]+)", outcome.report or ""):
        # The message may go on after the path, and the path may hold spaces.
        for name in itertools.accumulate(re.split(r"(?=[\s:,.)])", rest)):
            if name and os.path.exists(trained / name) and not os.path.exists(output / name):  # noqa: PTH110 (Path.exists raises if the name is too long)
                remedy = (
                    f"Training wrote {name} to {trained}, but under {mode}, run.output_dir is a new, empty "
                    f'folder. Read the file from run.dir / "output" / "{name}", and pass --edited-source to run '
                    "your edit."
                )
                return replace(outcome, report=f"{(outcome.report or '').rstrip()}\n{remedy}")
    return outcome


def _new_folder(wanted: Path) -> Path:
    for number in itertools.count(1):
        path = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
