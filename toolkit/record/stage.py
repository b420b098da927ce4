"""A stand-in for a run's working folder, as the record describes it, for replays to work in."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit.config.secrets import reveal
from toolkit.errors import ToolkitError
from toolkit.record.folder import RunFolder


@dataclass(frozen=True)
class Stage:
    """A mirror of the whole file system, so that a path such as ../data leads where it always did."""

    root: Path

    def of(self, real: Path) -> Path:
        return self.root / real.relative_to("/")


@contextlib.contextmanager
def staged(folder: RunFolder, project: Path, made: Iterable[Path] = ()) -> Iterator[Stage]:
    """Recorded files are copies, what the run `made` is absent, and all else is a link to the real thing."""
    with tempfile.TemporaryDirectory(prefix="toolkit-stage-") as scratch:
        stage, absent = Stage(Path(scratch)), set(made)
        copies = folder.source / "project"
        for own in (project, *(path.parent for path in absent if not absent.intersection(path.parents))):
            stage.of(own).mkdir(parents=True, exist_ok=True)
        for copy in filter(Path.is_file, copies.rglob("*")):
            if (real := project / copy.relative_to(copies)) not in absent:
                _restore(copy, stage.of(real))
        for own in [stage.root, *(path for path in stage.root.rglob("*") if path.is_dir())]:
            with contextlib.suppress(OSError):  # the real folder is gone, or may not be listed
                for real in ("/" / own.relative_to(stage.root)).iterdir():
                    if real not in absent and real != stage.root and not stage.of(real).exists():
                        stage.of(real).symlink_to(real)
        yield stage


def _restore(copy: Path, target: Path) -> None:
    try:
        content = reveal(copy.read_bytes())
    except ToolkitError:  # it held a secret that only the working file still knows, so that file stands in
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)
    if content.startswith(b"#!"):
        target.chmod(0o700)
