"""Note an attempt's start, what it changed and how it ended in the run's record."""

import contextlib
import shlex
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.config.compose import Experiment
from toolkit.config.guarantee import EXACT, RECORDED, guarantee_of
from toolkit.config.keys import identity
from toolkit.launcher.supervisor import Outcome
from toolkit.protocol.events import Change, Doubt, Event, FollowsTheClock, NeedsOneRank, Versions
from toolkit.protocol.job import Replay
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.files import now, write_json
from toolkit.record.find import known_as
from toolkit.record.findings import standing_of
from toolkit.record.folder import FINISHED, INTERRUPTED, RUNNING, Attempt, Manifest, RunFolder
from toolkit.record.provenance.machine import user_name
from toolkit.record.provenance.schema import Provenance


@dataclass(frozen=True)
class Start:
    # The ranks' working folder.
    project: Path
    nproc: int
    environment: dict[str, str]
    provenance: Provenance
    checkpoint: Checkpoint | None = None
    extended: dict[str, list[Any]] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    allow_changes: bool = False
    replay: Replay | None = None
    # The run that a replay repeats, which has the weights of `init_from` in place of the replay's own folder.
    original: RunFolder | None = None
    moved: list[str] = field(default_factory=list)


class AttemptRecord:
    def __init__(
        self,
        folder: RunFolder,
        manifest: Manifest,
        experiment: Experiment,
        start: Start,
        say: Callable[[str], None] = print,
    ) -> None:
        self._folder, self._manifest, self._secrets = folder, manifest, experiment.secrets
        self._provenance, self._say = start.provenance, say
        if manifest.attempts and manifest.attempts[-1].status == RUNNING:
            manifest.attempts[-1].status = INTERRUPTED
        self._attempt = Attempt(
            started=now(),
            command=list(map(self._secrets.with_command(sys.argv).hide_in_argument, sys.argv)),
            host=socket.gethostname(),
            user=user_name(),
            nproc=start.nproc,
            device=start.provenance["device"],
            from_step=start.checkpoint.step if start.checkpoint else 0,
            extended=start.extended,
            moved=start.moved,
        )
        manifest.attempts.append(self._attempt)
        config = experiment.config
        if len(manifest.attempts) > 1:
            config = self._secrets.as_recorded(config, folder.read_config())
        manifest.identity = identity(config)
        if not self._attempt.from_step:  # all of the result comes from this attempt, whatever came before
            manifest.guarantee = guarantee_of(experiment.keys)
            if start.changes:
                manifest.doubts, manifest.needs_one_rank = [], []
        self._write_provenance()
        # A first manifest must find its config beside it; a changed config must not land before its mention.
        if len(manifest.attempts) == 1:
            write_json(folder.hparams, config)
        self._note_changes(start.changes)
        write_json(folder.hparams, config)

    def on_event(self, event: Event) -> None:
        if isinstance(event, Versions):
            self._provenance["versions"].update({"cudnn": event.versions["cudnn"], "nccl": event.versions["nccl"]})
            self._write_provenance()
        elif isinstance(event, Change):
            self._note_changes([event.text])
        elif isinstance(event, Doubt) and (text := self._keep(event.text, self._manifest.doubts)):
            if self._manifest.guarantee == EXACT:
                self._say(
                    f"{text}\nSo the run's guarantee is '{standing_of(self._folder, self._manifest).guarantee}'. If "
                    "the result does not depend on the number of ranks, a replay on other ranks shows that and makes "
                    f"the run 'exact' again: toolkit reproduce {shlex.quote(str(known_as(self._folder)))}"
                )
        elif isinstance(event, NeedsOneRank) and (text := self._keep(event.text, self._manifest.needs_one_rank)):
            self._say(f"{text}\nThat is right on one rank, so resume, verify and reproduce will use one rank too.")
        elif isinstance(event, FollowsTheClock) and self._manifest.guarantee != RECORDED:
            self._manifest.guarantee = RECORDED
            self._folder.write_manifest(self._manifest)
            self._say(
                "The experiment has read a clock, so what it broadcasts may differ in another run."
                f"{self._secrets.hide(event.line)}\nThe run's guarantee is now '{RECORDED}'. It keeps those values, "
                "and resume, verify and reproduce use them. To stop in time and stay exact, set max_minutes."
            )

    def end(self, outcome: Outcome) -> None:
        self._attempt.status, self._attempt.ended, self._attempt.error = outcome.status, now(), outcome.error
        # On a full disk, the failure itself is the news; the run then reads as interrupted.
        with contextlib.nullcontext() if outcome.status == FINISHED else contextlib.suppress(OSError):
            self._folder.write_manifest(self._manifest)

    def _keep(self, text: str, kept: list[str]) -> str | None:
        """Returns the text as it is kept, if it is new. Every rank may send it, in every attempt."""
        if (text := self._secrets.hide(text)) in kept:
            return None
        kept.append(text)
        self._folder.write_manifest(self._manifest)
        return text

    def _note_changes(self, changes: list[str]) -> None:
        self._attempt.changes += changes
        if changes and self._attempt.from_step:
            self._manifest.guarantee = RECORDED
        self._folder.write_manifest(self._manifest)

    def _write_provenance(self) -> None:
        hidden = self._secrets.hide_in_values(self._provenance)
        write_json(self._folder.provenance(len(self._manifest.attempts)), hidden)
