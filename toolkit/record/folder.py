"""The run folder: where each part lies, and the manifest that describes the run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from toolkit.config.keys import Config
from toolkit.errors import ToolkitError
from toolkit.record import lock
from toolkit.record.checkpoints import Checkpoints
from toolkit.record.files import read_json, write_json

# A run keeps the version that it began with, also when it is resumed or reproduced.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
LOCK = ".toolkit.lock"
RUNNING, FINISHED, INTERRUPTED, FAILED = "running", "finished", "interrupted", "failed"


@dataclass
class Attempt:
    """One start of a run: the first, or a resume."""

    started: str
    command: list[str]
    host: str
    user: str
    nproc: int
    device: str
    from_step: int
    status: str = RUNNING
    ended: str | None = None
    error: str | None = None
    # Keys such as `steps` that this attempt raised, each with its old and new value.
    extended: dict[str, list[Any]] = field(default_factory=dict)
    # What this attempt changed although it can alter the bits.
    changes: list[str] = field(default_factory=list)


@dataclass
class Manifest:
    id: str
    name: str
    created: str
    identity: str
    guarantee: str
    # The working folder of the ranks; relative paths in the config count from it.
    project: str
    debug: bool = False
    # The command line of the user's own script, if one holds the experiment.
    argv: list[str] = field(default_factory=list)
    # The Slurm job or torchrun rendezvous that began the run, by which a restart finds it again.
    launch_id: str | None = None
    # The id of the run that this one replays.
    reproduces: str | None = None
    attempts: list[Attempt] = field(default_factory=list)
    format_version: int = FORMAT_VERSION


def is_run_folder(path: Path) -> bool:
    """Cheap enough for a walk over a project. Other tools write a manifest.json too, hence the second test."""
    return os.path.exists(path / LOCK) or (os.path.exists(path / MANIFEST) and os.path.exists(path / "hparams.json"))  # noqa: PTH110 (Path.exists raises in a folder that we may not enter)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.hparams = path / "hparams.json"
        self.metrics = path / "metrics.jsonl"
        self.seam = path / "seam.jsonl"
        self.data_hashes = path / "data.json"
        self.imports = path / "imports.json"
        self.outputs = path / "outputs.json"
        self.script_notes = path / "script.json"
        self.result = path / "result.json"
        self.source = path / "source"
        self.source_index = path / "source.json"
        self.cfgs = path / "cfgs"
        self.logs = path / "logs"
        self.output = path / "output"
        self.summaries = path / "summaries"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def provenance(self, attempt: int) -> Path:
        """Attempts count from 1."""
        return self.path / "provenance" / f"attempt-{attempt}.json"

    def holds_a_run(self) -> bool:
        return is_run_folder(self.path) and (self.path / MANIFEST).is_file()

    @contextmanager
    def owned(self) -> Iterator[int]:
        """Make the folder if need be, and be its only writer. Yields the lock's descriptor."""
        if self.path.exists() and not is_run_folder(self.path) and (self.path.is_file() or any(self.path.iterdir())):
            raise ToolkitError(f"{self.path} holds files that are not a run. Give run_dir a new or empty folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        with lock.hold(self.path / LOCK) as descriptor:
            yield descriptor

    def make_subfolders(self) -> None:
        for folder in (self.cfgs, self.logs, self.checkpoints.path, self.summaries, self.output):
            folder.mkdir(exist_ok=True)
        self.provenance(1).parent.mkdir(exist_ok=True)

    def read_config(self) -> Config:
        config: Config = read_json(self.hparams)
        return config

    def read_manifest(self) -> Manifest:
        path = self.path / MANIFEST
        content = read_json(path)
        try:
            if content["format_version"] > FORMAT_VERSION:
                raise ToolkitError(
                    f"{self.path} has format version {content['format_version']}, and this toolkit reads up to "
                    f"{FORMAT_VERSION}. Upgrade toolkit."
                )
            return Manifest(**{**content, "attempts": [Attempt(**attempt) for attempt in content["attempts"]]})
        except (KeyError, TypeError) as error:
            raise ToolkitError(f"{path} is damaged ({error!r}). Restore it from a copy of the run.") from None

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / MANIFEST, asdict(manifest))

    def status(self, manifest: Manifest) -> str:
        if manifest.attempts[-1].status != RUNNING or lock.is_held(self.path / LOCK):
            return manifest.attempts[-1].status
        # The run may have ended in good order since `manifest` was read.
        status = self.read_manifest().attempts[-1].status
        return INTERRUPTED if status == RUNNING else status
