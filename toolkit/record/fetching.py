"""A run in an object store has a local folder whose files come on demand. For any other path, this does nothing."""

from collections.abc import Callable
from pathlib import Path

Wanted = Callable[[str], bool]
# By the folder that each fills. Ranks have none, so their launcher fetches what they will read.
_sources: dict[Path, Callable[[Wanted], None]] = {}


def serve(root: Path, source: Callable[[Wanted], None]) -> None:
    _sources[root] = source


def fetch(path: Path, only: Wanted = lambda name: True) -> Path:
    """Make sure that this file, or what lies in this folder, is here. `only` is given paths within the run."""
    if root := next((each for each in (path, *path.parents) if each in _sources), None) if _sources else None:
        below = "".join(f"{part}/" for part in path.relative_to(root).parts)
        _sources[root](lambda name: f"{name}/".startswith(below) and only(name))
    return path


def fetch_for_ranks(run: Path) -> None:
    """All that they may read, but for the tensors of checkpoints, which come as each is checked for damage."""
    unread = ("logs/", "pictures/", "summaries/", "wandb/")
    fetch(run, lambda name: not (name.startswith(unread) or is_tensors(name)))


def is_tensors(name: str) -> bool:
    return name.startswith("checkpoints/") and name.endswith(".safetensors")
