"""A variable that the loop filled from a file must not stand in for another file, in an evaluation or a branch.

No run can see what flows from a file into a variable. So a variable is suspected if it holds data after the step in
which the loop first read a file, and has not changed since.
"""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.config.keys import Config, flatten
from toolkit.config.toolkit_keys import OPERATIONAL
from toolkit.errors import abbreviate
from toolkit.record.files import sha256_of


@dataclass
class FirstUse:
    # The hash of each file that the loop read in one step, and the settings whose values are part of their paths.
    files: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    # The digest of each suspected variable.
    variables: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, paths: list[str], variables: dict[str, int], config: Config) -> "FirstUse":
        files = {}
        for path in paths:
            with contextlib.suppress(OSError):  # a temporary file
                files[path.removeprefix(f"{Path.cwd()}/")] = sha256_of(Path(path))
        settings = flatten({key: value for key, value in config.items() if key not in OPERATIONAL})
        naming = {key: value for key, value in settings.items() if any(_names(value, path) for path in paths)}
        return cls(files, naming, variables)

    def objection(self, config: Config) -> str | None:
        now = flatten(config)
        changed = [f"{key} is now {now.get(key)!r}" for key, value in self.settings.items() if now.get(key) != value]
        changed = changed or [
            f"{path} has changed" for path, old in self.files.items() if _hash_of(path) not in (old, None)
        ]
        if not changed:
            return None
        return (
            f"The loop read {abbreviate(self.files)} when it filled {abbreviate(map(repr, self.variables))}, which the "
            f"checkpoint holds. But {abbreviate(changed)}, so the result could be the old file's. Load such data "
            "before run.steps, and train anew."
        )


def _names(value: Any, path: str) -> bool:
    if isinstance(value, list):
        return any(_names(each, path) for each in value)
    if type(value) is int:  # such as a fold's number
        return str(value) in Path(path).name
    return isinstance(value, str) and bool(part := os.path.normpath(value).lstrip("./~")) and part in path


def _hash_of(path: str) -> str | None:
    return sha256_of(Path(path)) if Path(path).is_file() else None
