"""One attempt at a run: launch its ranks on the record, and say how that went."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from toolkit.attempts.attempt_record import AttemptRecord, Start
from toolkit.config.compose import Experiment
from toolkit.config.paths import with_home
from toolkit.config.toolkit_keys import DeepSpeedKeys
from toolkit.launcher import shared_memory
from toolkit.launcher.cluster.joined import launch_job
from toolkit.launcher.console import Console, format_metrics
from toolkit.launcher.supervisor import Outcome
from toolkit.protocol.job import TRAIN, Job
from toolkit.record.fetching import fetch
from toolkit.record.find import known_as
from toolkit.record.folder import FAILED, FINISHED, FolderLost, Manifest, RunFolder
from toolkit.record.inheritance import branch_step, initial_weights
from toolkit.record.provenance.source import copies_by_base
from toolkit.record.summary import Summary
from toolkit.trackers.mirrors import Mirrors


@dataclass(frozen=True)
class Ended:
    folder: RunFolder
    outcome: Outcome


def make_job(
    mode: str, folder: RunFolder, manifest: Manifest, experiment: Experiment, start: Start, output: Path | None = None
) -> Job:
    """`output` takes the place of the run's own output and log folders."""
    config, keys = experiment.config, experiment.keys
    if keys.run_dir and (start.project / with_home(keys.run_dir)).resolve() != folder.path.resolve():
        # The run was moved or copied. An experiment that writes to its config's run_dir must not use the old place.
        config = config | {"run_dir": str(folder.path.absolute())}
    weights = initial_weights(start.original or folder, keys)
    # A branch's changes apply whenever it starts from its parent's checkpoint, also in a resume or a replay.
    origin = manifest.parent if start.checkpoint and start.checkpoint.step == branch_step(manifest) else None
    changed = bool(start.changes or (origin and origin.changes and not origin.is_extension))
    return Job(
        mode=mode,
        config=config,
        run_dir=str(folder.path.absolute()),
        output_dir=str((output or folder.output).absolute()),
        log_dir=str((output or folder.logs).absolute()),
        project=str(start.project),
        # A replay works in a stand-in for the project, but an editable install still points at the real one.
        source_copies=copies_by_base(folder, Path(manifest.project)) | copies_by_base(folder, start.project),
        argv=manifest.argv,
        device=start.provenance["device"],
        world_size=start.nproc,
        checkpoint=str(start.checkpoint.path.absolute()) if start.checkpoint else None,
        initial_weights=str(weights.path.absolute()) if weights else None,
        debug=manifest.debug,
        allow_changes=start.allow_changes,
        replay=start.replay,
        format_version=manifest.format_version,
        changed=changed,
        has_other_inputs=changed,
        extended=bool(start.extended or (origin and origin.is_extension)),
        branches=origin is not None,
        deadline=experiment.composed_at + 60 * keys.max_minutes if keys.max_minutes and not start.replay else None,
        moved=start.moved,
        url=folder.url,
    )


def run_attempt(folder: RunFolder, manifest: Manifest, experiment: Experiment, start: Start, lock: int) -> Ended:
    for best in folder.checkpoints.best_first(experiment.keys.checkpoint)[:1]:
        fetch(best.path)  # for run.load_best
    job = make_job(TRAIN, folder, manifest, experiment, start)
    console = Console(experiment.keys.console, folder.logs / "launcher.log")
    record = AttemptRecord(folder, manifest, experiment, start, console.log if start.replay else console.say)
    _introduce(folder, manifest, job, start, console)
    try:
        with Mirrors(folder, experiment.keys, experiment.secrets, console) as mirrors:
            on_event = mirrors.watching(record.on_event)
            outcome = launch_job(job, start.environment, experiment.secrets, console, on_event, lock)
            record.end(outcome)
            if job.keys.max_restarts and outcome.calls_for_a_restart:
                mirrors.abandon()
    except FolderLost as loss:
        outcome = Outcome(FAILED, str(loss), str(loss), stop_requested=True)
    if outcome.report:
        console.log(outcome.report)
    elif not start.replay:
        _conclude(folder, outcome, console)
    return Ended(folder, outcome)


def complete_mirrors(folder: RunFolder, experiment: Experiment) -> None:
    """Under `max_restarts` a failed attempt leaves its trackers to the next. This is for when none follows."""
    console = Console(experiment.keys.console, folder.logs / "launcher.log")
    with suppress(FolderLost), Mirrors(folder, experiment.keys, experiment.secrets, console):
        pass


def _introduce(folder: RunFolder, manifest: Manifest, job: Job, start: Start, console: Console) -> None:
    parent = manifest.parent if job.branches or not start.checkpoint else None
    verb = f"Resuming from step {start.checkpoint.step}:" if start.checkpoint and not parent else "Training"
    ranks = "1 rank" if start.nproc == 1 else f"{start.nproc} ranks"
    console.say(f"{verb} {manifest.name} on {ranks} ({job.device}) in {known_as(folder)}")
    if parent:
        how = "It goes on from" if job.branches else "It starts from the weights of"
        changes = "".join(f"\n  - {change}" for change in parent.changes)
        console.say(f"{how} step {parent.step} of the run {parent.id} ({parent.name}).{changes}")
    if job.device == "cuda" and start.nproc > 1 and (shortage := shared_memory.shortage()):
        console.say(shortage)
    if start.moved:
        console.say(f"The run has moved, which arithmetic=portable allows: {'; '.join(start.moved)}")
    if start.changes and start.checkpoint:
        console.say(f"The run's guarantee is now '{manifest.guarantee}': {'; '.join(start.changes)}")
    if job.keys.backend != "deepspeed" and job.keys.deepspeed != DeepSpeedKeys():
        console.say("The deepspeed settings are unused without backend=deepspeed.")


def _conclude(folder: RunFolder, outcome: Outcome, console: Console) -> None:
    summary = Summary.read(folder)
    if outcome.status == FINISHED:
        console.say(f"Finished at step {summary.step}  {format_metrics(summary.latest_as_stored)}".rstrip())
        if summary.digest:
            console.say(f"Digest {summary.digest} ({summary.guarantee})")
        console.say(f"Run folder: {known_as(folder)}")
    else:
        console.say(
            f"Interrupted at step {summary.step}. To go on: toolkit resume {shlex.quote(str(known_as(folder)))}"
        )
