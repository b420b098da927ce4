"""The run folder: where each part lies, and the manifest that describes the run."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from toolkit.config.keys import Config
from toolkit.config.paths import Url
from toolkit.config.toolkit_keys import ToolkitKeys, toolkit_keys
from toolkit.errors import ToolkitError
from toolkit.record import lease, lock
from toolkit.record.anchor import Anchor
from toolkit.record.checkpoints import Checkpoints
from toolkit.record.files import read_json, write_json
from toolkit.record.formats import FORMAT_VERSION, Format

MANIFEST = "manifest.json"
LOCK = ".toolkit.lock"
# Says why the lock's file was taken away, if a process on another machine has taken over a stored run.
LOSS = ".toolkit.loss"
# In a row of seam.jsonl, what a first resume made of variables that may be timings. A second one tells.
SECOND_LOOK = "second_look"
# In the run's cfgs/.
FILLED_IN_FILE = "filled-in.json"
RUNNING, FINISHED, INTERRUPTED, FAILED = "running", "finished", "interrupted", "failed"
# How a run comes from another: it goes on with all of that one's state, or starts from its weights.
BRANCH, INIT_FROM = "branch", "init_from"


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
    # How the machine of a portable run differs from the one before, which costs it no guarantee.
    moved: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Parent:
    """The checkpoint of another run that a run starts from. That run may be gone by now."""

    kind: str
    id: str
    name: str
    step: int
    digest: str
    # The settings that a branch changed, each as "key: was 1, is 2".
    changes: list[str] = field(default_factory=list)
    # Those changes only raise `steps` or `epochs`.
    is_extension: bool = False
    parent: "Parent | None" = None
    # That run's `Manifest.makers`.
    makers: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, content: dict[str, Any] | None) -> "Parent | None":
        return cls(**{**content, "parent": cls.from_json(content["parent"])}) if content else None

    def lineage(self) -> "list[Parent]":
        """This one, its own parent, and so on."""
        return [self, *(self.parent.lineage() if self.parent else [])]


@dataclass
class Manifest:
    id: str
    name: str
    created: str
    identity: str
    # What the config and the resumes allow. `findings.standing_of` gives the one that stands.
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
    # That run's `makers`.
    original_makers: list[str] = field(default_factory=list)
    parent: Parent | None = None
    # What the ranks said in `Doubt` and `NeedsOneRank` events.
    doubts: list[str] = field(default_factory=list)
    needs_one_rank: list[str] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    @property
    def format(self) -> Format:
        return Format(self.format_version)

    def makers(self) -> list[str]:
        """Each USER@HOST of this run and of those that it comes from, whose names its files may hold too."""
        own = (f"{each.user}@{each.host}" for each in self.attempts)
        return sorted({*own, *self.original_makers, *(self.parent.makers if self.parent else [])})


def is_run_folder(path: Path) -> bool:
    """Cheap enough for a walk over a project. Other tools write a manifest.json too, hence the second test."""
    return os.path.exists(path / LOCK) or (os.path.exists(path / MANIFEST) and os.path.exists(path / "hparams.json"))  # noqa: PTH110 (Path.exists raises in a folder that we may not enter)


class FolderLost(ToolkitError):
    """The folder that a run was writing into is no longer its own."""


def describe_loss(path: Path, held_lock: Anchor | None = None) -> str:
    with suppress(OSError):
        return (path / LOSS).read_text(encoding="utf-8")
    if place := held_lock and _place_of(held_lock):
        return (
            f"{path} was moved to {place} while the run was writing to it, so the run was stopped. "
            f"To go on from its newest checkpoint: toolkit resume {shlex.quote(str(place))}"
        )
    if held_lock and (path / LOCK).exists() and (current := lease.newest(path)) and current.number > 1:
        return (
            f"A process on {current.holder.host} took over {path}, since this one had given no sign of life for too "
            "long. The run goes on there, and nothing more is written from here."
        )
    what = f"{path}, or its {LOCK}," if held_lock and path.exists() else path
    return (
        f"{what} was deleted, replaced or moved while toolkit was writing to it, so nothing more is written there. "
        "If you moved the run, give its new path to toolkit resume or toolkit eval."
    )


def take_hold(path: Path, folder: Path, identity: str | None = None) -> Anchor:
    """Hold `path`, which is `folder` or lies in it. `identity` is that of what another process found there."""
    with suppress(FileNotFoundError, NotADirectoryError):
        anchor = Anchor(path)
        if identity in (None, anchor.identity):
            return anchor
    raise FolderLost(describe_loss(folder))


def _place_of(held_lock: Anchor) -> Path | None:
    found = held_lock.find()
    return found.parent if found and found.name == LOCK and (found.parent / MANIFEST).exists() else None


class _Part:
    """A path in a run folder. It is worked out at each use, since the folder may have been moved or lost."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", kind: type) -> Path:
        return folder.part(self._name)


class RunFolder:
    """While a process holds the lock, its paths follow the folder, and never lead into another that took its place."""

    hparams = _Part("hparams.json")
    metrics = _Part("metrics.jsonl")
    seam = _Part("seam.jsonl")
    broadcasts = _Part("broadcasts.jsonl")
    batches = _Part("batches.jsonl")
    data_hashes = _Part("data.json")
    imports = _Part("imports.json")
    outputs = _Part("outputs.json")
    script_notes = _Part("script.json")
    result = _Part("result.json")
    findings = _Part("verified.jsonl")
    source = _Part("source")
    source_index = _Part("source.json")
    cfgs = _Part("cfgs")
    logs = _Part("logs")
    output = _Part("output")
    summaries = _Part("summaries")
    # Of a run that lives in an object store, for which the folder only stands.
    url: Url | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self.held_lock: Anchor | None = None
        self._anchor: Anchor | None = None

    @classmethod
    def pinned(cls, held_lock: Anchor) -> "RunFolder":
        """The folder of that lock, reached through a descriptor, so that a move cannot lead a long write astray."""
        anchor = take_hold(held_lock.origin.parent, held_lock.origin.parent)
        folder = cls(anchor.path)
        folder.held_lock, folder._anchor = held_lock, anchor
        return folder

    @property
    def path(self) -> Path:
        """Where the folder is or, if it is lost, where it last was."""
        self._follow()
        return self._path

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.part("checkpoints"))

    def part(self, name: str) -> Path:
        if self.held_lock and not self._follow():
            raise FolderLost(describe_loss(self.held_lock.origin.parent, self.held_lock))
        return self._path / name

    def provenance(self, attempt: int) -> Path:
        """Attempts count from 1."""
        return self.part("provenance") / f"attempt-{attempt}.json"

    def holds_a_run(self) -> bool:
        return is_run_folder(self.path) and (self.path / MANIFEST).is_file()

    @contextmanager
    def owned(self) -> Iterator[int]:
        """Make the folder if need be, and be its only writer. Yields the lock's descriptor."""
        if self.path.exists() and not is_run_folder(self.path) and (self.path.is_file() or any(self.path.iterdir())):
            raise ToolkitError(f"{self.path} holds files that are not a run. Give run_dir a new or empty folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        with lock.hold(self.path / LOCK) as descriptor:
            held = self.held_lock = Anchor(self.path / LOCK, descriptor)
            try:
                if held.has_left():
                    raise FolderLost(f"{held.origin.parent} was moved or deleted during this start. Start again.")
                yield descriptor
                self._follow()
            finally:
                self.held_lock = None

    def _follow(self) -> bool:
        """Returns whether the folder can be found."""
        held = self.held_lock
        if held is None or held.is_at(self._path / LOCK):
            return True
        place = _place_of(held)
        self._path = place or self._path
        return place is not None

    def refresh(self) -> None:
        """For a folder that is a copy: what is read from now on is as the run is now."""

    def share_finding(self, line: bytes) -> None:
        """For a folder that is a copy: add to the run itself what was added to `findings`."""

    def make_subfolders(self) -> None:
        for folder in (self.cfgs, self.logs, self.checkpoints.path, self.summaries, self.output):
            folder.mkdir(exist_ok=True)
        self.provenance(1).parent.mkdir(exist_ok=True)

    def read_config(self) -> Config:
        config: Config = read_json(self.hparams)
        return config

    def read_keys(self) -> ToolkitKeys:
        format_version = self.read_manifest().format_version  # first, since it refuses a newer format
        return toolkit_keys(self.read_config(), format_version)

    def read_manifest(self) -> Manifest:
        path = self.part(MANIFEST)
        content = read_json(path)
        try:
            if content["format_version"] > FORMAT_VERSION:
                raise ToolkitError(
                    f"{self.path} has format version {content['format_version']}, and this toolkit reads up to "
                    f"{FORMAT_VERSION}. Upgrade toolkit."
                )
            attempts = [Attempt(**attempt) for attempt in content["attempts"]]
            return Manifest(**{**content, "attempts": attempts, "parent": Parent.from_json(content.get("parent"))})
        except (KeyError, TypeError) as error:
            raise ToolkitError(f"{path} is damaged ({error!r}). Restore it from a copy of the run.") from None

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.part(MANIFEST), asdict(manifest))

    def status(self, manifest: Manifest) -> str:
        last = manifest.attempts[-1]
        if last.status != RUNNING or lock.is_held(self.path / LOCK):
            return last.status
        # The run may have ended in good order since `manifest` was read.
        status = self.read_manifest().attempts[-1].status
        return INTERRUPTED if status == RUNNING else status
