"""What `run.output_dir` held at a checkpoint: by its list or, before format 3, as far as file times tell."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.record.checkpoints import Checkpoint
from toolkit.record.folder import RunFolder
from toolkit.record.output_files import OutputFiles


@dataclass(frozen=True)
class Outputs:
    """Some of the files and folders that lie in `root`."""

    root: Path
    paths: frozenset[Path]
    # Those that a checkpoint lists, in place of `paths`.
    listed: OutputFiles | None = field(default=None, hash=False)

    @classmethod
    def all_in(cls, root: Path) -> "Outputs":
        return cls(root, frozenset(path for path in root.rglob("*") if path.is_file() or path.is_dir()))

    def copy_to(self, target: Path) -> None:
        if self.listed:
            self.listed.copy([self.root], target)
        for path in sorted(self.paths):
            copy = target / path.relative_to(self.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file():
                shutil.copy2(path, copy)
            elif path.is_symlink():
                shutil.copytree(path, copy, ignore_dangling_symlinks=True)
            elif path.is_dir():
                copy.mkdir(exist_ok=True)


def likely_outputs(checkpoint: Checkpoint) -> list[Outputs]:
    """The likeliest first: what is no newer than the checkpoint, also the newer files beside that, all, and nothing.

    A newer file may have been created after the checkpoint, or only changed, and its time does not say which.
    An older one may hold later steps too, since those go on while a checkpoint is written.
    """
    everything = Outputs.all_in(_output_beside(checkpoint))
    root, paths, saved = everything.root, everything.paths, _saved_at(checkpoint)
    if listed := OutputFiles.at(checkpoint):  # it cannot give a file that was rewritten later
        as_now = frozenset(path for path in paths if listed.has(str(path.relative_to(root))))
        guesses = dict.fromkeys((as_now, paths, frozenset[Path]()))
        return [Outputs(root, frozenset(), listed), *(Outputs(root, each) for each in guesses)]
    older = {path for path in paths if _changed_at(path) <= saved}
    older |= paths & {parent for path in older for parent in path.parents}
    beside = {path for path in paths if path.is_file() and (path.parent == root or path.parent in older)}
    return [Outputs(root, each) for each in dict.fromkeys(map(frozenset, (older, older | beside, paths, set())))]


def may_have_had_outputs(checkpoint: Checkpoint) -> bool:
    """Also if they look old, since a copy of a run has other times, and if they were deleted later."""
    if listed := OutputFiles.at(checkpoint):
        return listed != OutputFiles()
    root = _output_beside(checkpoint)
    return root.is_dir() and (any(root.iterdir()) or _changed_at(root) > _saved_at(checkpoint))


def _output_beside(checkpoint: Checkpoint) -> Path:
    return RunFolder(checkpoint.path.parent.parent).output


def _saved_at(checkpoint: Checkpoint) -> float:
    return min(map(_changed_at, checkpoint.path.glob("*")), default=0)


def _changed_at(path: Path) -> float:
    try:
        return path.lstat().st_mtime
    except FileNotFoundError:  # the run is still going
        return float("inf")
