"""Write generated data so that a crash cannot leave half of it behind."""

import shutil
from collections.abc import Callable
from pathlib import Path


def ensure_folder(root: Path, write: Callable[[Path], None]) -> None:
    """Unless `root` exists, let `write` fill another folder, which then takes its name."""
    if root.exists():
        return
    partial = root.with_name(f"{root.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    write(partial)
    partial.rename(root)
