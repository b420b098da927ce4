"""A stand-in for a run's working folder, as the record describes it, for replays to work in."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit.record.folder import RunFolder


@dataclass(frozen=True)
class Stage:
    """A mirror of the whole file system, so that a path such as ../data leads where it always did."""

    root: Path

    def of(self, real: Path) -> Path:
        return self.root / real.relative_to("/")


@contextlib.contextmanager
def staged(folder: RunFolder, project: Path, outputs: Iterable[Path] = ()) -> Iterator[Stage]:
    """Recorded files are copies, `outputs` are absent, and all else is a link to the real thing.

    So a replay reads the source and configs as they were, and cannot overwrite what the run wrote.
    """
    with tempfile.TemporaryDirectory(prefix="toolkit-stage-") as scratch:
        stage, absent = Stage(Path(scratch)), set(outputs)
        for own in (project, *(output.parent for output in absent)):
            stage.of(own).mkdir(parents=True, exist_ok=True)
        if (folder.source / "project").is_dir():
            shutil.copytree(
                folder.source / "project", stage.of(project), dirs_exist_ok=True, copy_function=shutil.copyfile
            )
        for output in absent:
            stage.of(output).unlink(missing_ok=True)
        for own in [stage.root, *(path for path in stage.root.rglob("*") if path.is_dir())]:
            own.chmod(0o700)  # the record may be read-only
            with contextlib.suppress(OSError):  # the real folder is gone, or may not be listed
                for real in ("/" / own.relative_to(stage.root)).iterdir():
                    if real not in absent and real != stage.root and not stage.of(real).exists():
                        stage.of(real).symlink_to(real)
        yield stage
