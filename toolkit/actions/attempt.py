"""One attempt at a run: note its start in the record, supervise its ranks, and note how it ended."""

import contextlib
import json
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.config.compose import Experiment
from toolkit.config.guarantee import RECORDED, guarantee_of
from toolkit.config.keys import identity
from toolkit.launcher import shared_memory
from toolkit.launcher.console import Console, format_metrics
from toolkit.launcher.job import TRAIN, Job
from toolkit.launcher.supervisor import Event, Outcome, supervise
from toolkit.record.files import now, write_json
from toolkit.record.folder import FINISHED, INTERRUPTED, RUNNING, Attempt, Manifest, RunFolder
from toolkit.record.provenance import user_name
from toolkit.record.source import copies_by_base
from toolkit.record.summary import summarize
from toolkit.trackers.mirrors import Mirrors, require_trackers


@dataclass(frozen=True)
class Start:
    project: Path
    nproc: int
    environment: dict[str, str]
    provenance: dict[str, Any]
    from_step: int | None = None
    extended: dict[str, list[Any]] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    allow_changes: bool = False


@dataclass(frozen=True)
class Ended:
    folder: RunFolder
    outcome: Outcome


def run_attempt(folder: RunFolder, manifest: Manifest, experiment: Experiment, start: Start, lock: int) -> Ended:
    require_trackers(experiment.config)
    record = _AttemptRecord(folder, manifest, experiment, start)
    job = Job(
        mode=TRAIN,
        config=experiment.config,
        run_dir=str(folder.path.absolute()),
        output_dir=str(folder.output.absolute()),
        log_dir=str(folder.logs.absolute()),
        project=str(start.project),
        source_copies=copies_by_base(folder, start.project),
        device=start.provenance["device"],
        world_size=start.nproc,
        from_step=start.from_step,
        debug=manifest.debug,
        allow_changes=start.allow_changes,
    )
    console = Console(experiment.config["console"], folder.logs / "launcher.log")
    verb = "Training" if start.from_step is None else f"Resuming from step {start.from_step}:"
    ranks = "1 rank" if start.nproc == 1 else f"{start.nproc} ranks"
    console.say(f"{verb} {manifest.name} on {ranks} ({job.device}) in {folder.path}")
    if job.device == "cuda" and start.nproc > 1 and (shortage := shared_memory.shortage()):
        console.say(shortage)
    if start.changes and start.from_step:
        console.say(f"The run's guarantee is now '{manifest.guarantee}': {'; '.join(start.changes)}")
    if experiment.config["backend"] != "deepspeed" and any(
        v is not None for v in experiment.config["deepspeed"].values()
    ):
        console.say("The deepspeed settings are unused without backend=deepspeed.")
    with Mirrors(folder, experiment.config, experiment.secrets, console) as mirrors:
        on_event = mirrors.watching(record.on_event)
        outcome = supervise(job, start.environment, experiment.secrets, console, on_event, lock)
        record.end(outcome)
    _announce(folder, outcome, console)
    return Ended(folder, outcome)


class _AttemptRecord:
    def __init__(self, folder: RunFolder, manifest: Manifest, experiment: Experiment, start: Start) -> None:
        self._folder, self._manifest, self._secrets = folder, manifest, experiment.secrets
        self._provenance = start.provenance
        if manifest.attempts and manifest.attempts[-1].status == RUNNING:
            manifest.attempts[-1].status = INTERRUPTED
        self._attempt = Attempt(
            started=now(),
            command=[self._secrets.hide_in_argument(argument) for argument in sys.argv],
            host=socket.gethostname(),
            user=user_name(),
            nproc=start.nproc,
            device=start.provenance["device"],
            from_step=start.from_step or 0,
            extended=start.extended,
        )
        manifest.attempts.append(self._attempt)
        manifest.identity = identity(experiment.config)
        if not start.from_step:  # all of the result comes from this attempt, whatever came before
            manifest.guarantee = guarantee_of(experiment.config)
        self._write_provenance()
        # A first manifest must find its config beside it; a changed config must not land before its mention.
        if len(manifest.attempts) == 1:
            write_json(folder.hparams, experiment.config)
        self._note_changes(start.changes)
        write_json(folder.hparams, experiment.config)

    def on_event(self, event: Event) -> None:
        if event["kind"] == "versions":
            self._provenance["versions"].update(event["versions"])
            self._write_provenance()
        elif event["kind"] == "change":
            self._note_changes([event["text"]])

    def end(self, outcome: Outcome) -> None:
        self._attempt.status, self._attempt.ended, self._attempt.error = outcome.status, now(), outcome.error
        # On a full disk, the failure itself is the news; the run then reads as interrupted.
        with contextlib.nullcontext() if outcome.status == FINISHED else contextlib.suppress(OSError):
            self._folder.write_manifest(self._manifest)

    def _note_changes(self, changes: list[str]) -> None:
        self._attempt.changes += changes
        if changes and self._attempt.from_step:
            self._manifest.guarantee = RECORDED
        self._folder.write_manifest(self._manifest)

    def _write_provenance(self) -> None:
        hidden = json.loads(self._secrets.hide(json.dumps(self._provenance)))
        write_json(self._folder.provenance(len(self._manifest.attempts)), hidden)


def _announce(folder: RunFolder, outcome: Outcome, console: Console) -> None:
    summary = summarize(folder)
    if outcome.report:
        console.log(outcome.report)
    elif outcome.status == FINISHED:
        console.say(f"Finished at step {summary['step']}  {format_metrics(summary['metrics'])}".rstrip())
        console.say(f"Digest {summary['digest']} ({summary['guarantee']})\nRun folder: {folder.path}")
    else:
        console.say(f"Interrupted at step {summary['step']}. To go on: toolkit resume {folder.path}")
