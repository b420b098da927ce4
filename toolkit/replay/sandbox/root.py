"""A stand-in for a run's working folder, as the record describes it."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.record.fetching import fetch_for_ranks
from toolkit.record.files import read_json, write_json
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.originals import original
from toolkit.replay.sandbox import confinement
from toolkit.replay.sandbox.confinement import LANDLOCK, OVERLAY, UNPROTECTED


@dataclass(frozen=True)
class SandboxRoot:
    """A mirror of the whole file system, so that a path such as ../data leads where it always did."""

    root: Path

    def of(self, real: Path) -> Path:
        return self.root / real.relative_to("/")

    def real(self, path: Path) -> Path:
        return "/" / path.relative_to(self.root) if path.is_relative_to(self.root) else path

    def folders(self) -> list[Path]:
        """The real folders that have one of their own here, each after those in it."""
        return [self.real(Path(folder)) for folder, _, _ in os.walk(self.root, topdown=False)]

    def link_the_rest(self, absent: set[Path]) -> None:
        for folder in self.folders():
            with contextlib.suppress(OSError):  # the real folder is gone, or may not be listed
                for real in folder.iterdir():
                    if not (real in absent or os.path.lexists(self.of(real))):
                        self.of(real).symlink_to(real)


@dataclass(frozen=True)
class Subject:
    """What a sandbox's base is made from. Its replays each get a sandbox that is built from this."""

    original: RunFolder
    project: Path
    # What the run made, and a replay must not find.
    absent: set[Path]
    # For each input that the run overwrote, a copy of it as it was.
    overwritten: dict[Path, Path]
    # How the kernel guards the user's files.
    method: str
    # The working files stay, in place of the recorded source.
    edited_source: bool

    @classmethod
    def of(cls, sandbox_base: SandboxRoot) -> "Subject":
        (folder, project, *absent), overwritten, method, edited_source = read_json(_note(sandbox_base))
        copies = {Path(real): Path(copy) for real, copy in overwritten.items()}
        return cls(RunFolder(Path(folder)), Path(project), set(map(Path, absent)), copies, method, edited_source)

    def sources(self) -> Iterator[tuple[Path, bytes]]:
        """The place and the recorded content of each source file."""
        copies = self.original.source / "project"
        for copy in [] if self.edited_source else filter(Path.is_file, copies.rglob("*")):
            # A file that held a secret which only the working file still knows is left to that file.
            with contextlib.suppress(ToolkitError):
                if (
                    physical(real := self.project / copy.relative_to(copies)) not in self.absent
                    and physical(real) not in self.overwritten
                ):
                    yield real, original(self.original, str(copy.relative_to(self.original.source)), real)


@contextlib.contextmanager
def sandbox_base_of(
    folder: RunFolder,
    project: Path,
    made: Iterable[Path] = (),
    overwritten: Mapping[Path, Path] | None = None,
    *,
    edited_source: bool = False,
    unprotected: bool = False,
) -> Iterator[SandboxRoot]:
    """For reading: recorded files are copies, what the run `made` is absent, and all else links to the real thing."""
    fetch_for_ranks(folder.path)
    copies = {physical(real): copy for real, copy in (overwritten or {}).items()}
    absent = set(map(physical, made)) - copies.keys()
    with tempfile.TemporaryDirectory(prefix="toolkit-") as scratch:
        sandbox_base = SandboxRoot(Path(scratch).resolve() / "fs")
        method = _best_method(sandbox_base, project.resolve(), unprotected)
        subject = Subject(RunFolder(folder.path.resolve()), project, absent, copies, method, edited_source)
        sandbox_base.of(project).mkdir(parents=True)
        paths = [str(path) for path in (subject.original.path, project, *subject.absent)]
        earlier = {str(real): str(copy) for real, copy in copies.items()}
        write_json(_note(sandbox_base), [paths, earlier, method, edited_source])
        for real, content in subject.sources():
            restore(sandbox_base.of(real), content)
        sandbox_base.link_the_rest(subject.absent)
        yield sandbox_base


def _best_method(sandbox_base: SandboxRoot, project: Path, unprotected: bool) -> str:
    """Tried out in a process of its own: versions and settings do not tell what a container or a policy forbids."""

    def works(method: str) -> bool:
        trial = SandboxRoot(sandbox_base.root.with_name(method) / "root")
        trial.of(project).mkdir(parents=True)
        command = confinement.trial_command(method, trial.root, project)
        return subprocess.run(command, capture_output=True).returncode == 0

    if works(OVERLAY):
        return OVERLAY
    if works(LANDLOCK):
        print(
            "No overlay can be mounted here, so the replay works on copies, and is denied any other write.", flush=True
        )
        return LANDLOCK
    if not unprotected:
        raise ToolkitError(
            "Neither an overlay nor Landlock works here, so nothing could keep a replay from changing your files. "
            "Use Linux 5.13 or later with Landlock turned on. If the program may write again whatever it wrote, as "
            "in a container that you throw away, pass --unprotected to toolkit verify, reproduce or resume."
        )
    print("Neither an overlay nor Landlock works here, so the replay may change your files.", flush=True)
    return UNPROTECTED


def physical(path: Path) -> Path:
    """With the links among its parents followed."""
    return Path(os.path.realpath(path.parent), path.name)


def restore(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)
    if content.startswith(b"#!"):
        target.chmod(0o700)


def _note(sandbox_base: SandboxRoot) -> Path:
    return sandbox_base.root.with_name("subject.json")
