"""What older run folders need. Only the config's keys say for themselves which format brought them.

0.1.0 wrote format 1, and 0.2.0 format 2. A run keeps the format that it began with, also when it is resumed or
reproduced, so that it comes to the bits that it would have had.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.config.secrets.hiding import MARK, reveal
from toolkit.config.secrets.rules import is_plain, is_secret_variable
from toolkit.errors import ToolkitError

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Format:
    version: int

    @property
    def has_plain_fingerprint(self) -> bool:
        """A row's fingerprint comes from plain sums of the weights' bits, and not from checksums."""
        return self.version < 2

    @property
    def extends_with_new_settings(self) -> bool:
        """When `steps` is raised, what the set-up derives from it replaces what the checkpoint held."""
        return self.version >= 2

    @property
    def removes_hazards(self) -> bool:
        """Unseeded generators get seeds, and folders' listings and optimizers' groups get a fixed order."""
        return self.version >= 3

    @property
    def refuses_side_effects(self) -> bool:
        """On several ranks. An older run was allowed to begin with them, so it may end, with a doubt."""
        return self.version >= 3

    @property
    def refuses_doubtful_initial_weights(self) -> bool:
        """`init_from` refuses ties of unequal weights, computed weights and stale adapters."""
        return self.version >= 3

    @property
    def pairs_adapter_copies(self) -> bool:
        """`init_from` sees through the copies that PEFT keeps of its `modules_to_save`."""
        return self.version >= 3

    @property
    def keeps_config_classes(self) -> bool:
        """A structured config reaches the experiment with its classes, and not as plain data."""
        return self.version >= 3


def has_hashes_of_originals(source_index: dict[str, Any]) -> bool:
    """Of the source files whose copies have marks in place of secrets. Format 1 has none."""
    return "redacted" in source_index


def changed_by_variables(source: Path, index: dict[str, Any]) -> list[str]:
    """Format 1 also took plain settings for secrets. These files of its `source` copy would now read differently."""
    changed = []
    for name in [] if has_hashes_of_originals(index) else index["files"]:
        tree, _, path = name.partition("/")
        copy, working = source / name, Path(index["bases"][tree], path)
        for line in _marked_lines(copy) if copy.is_file() else []:
            variables = variables_in(line)
            plain = [each for each in variables if not is_secret_variable(each, os.environ.get(each, ""))]
            if plain and all(each in os.environ for each in variables):
                fitting = _lines_like(line, working)
                if fitting and reveal(line) not in fitting:
                    changed.append(f"{name} (it takes text from {', '.join(plain)}, which had another value)")
    return changed


def confirmed_original(copy: Path, working: Path, way_out: str) -> bytes:
    """Format 1 kept no hash of the original, so the working file has to bear out each line with a mark."""
    for line in _marked_lines(copy):
        revealed, fitting = reveal(line), _lines_like(line, working)
        if all(map(_is_credential, variables_in(line))):
            is_sure = revealed in fitting or not fitting
        else:  # the variable and the working file may have been changed together
            is_sure = revealed in fitting and working.stat().st_mtime <= copy.stat().st_mtime
        if not is_sure:
            raise ToolkitError(
                f"The record's copy of {working} takes part of its text from {', '.join(variables_in(line))}, and that "
                f"may not be what first ran. Export the first value and leave the file as it was, {way_out}."
            )
    return reveal(copy.read_bytes())


def variables_in(content: bytes) -> list[str]:
    """Those that the marks of secrets name."""
    return sorted({mark[1].decode() for mark in MARK.finditer(content) if mark[1]})


def _marked_lines(copy: Path) -> list[bytes]:
    content = copy.read_bytes()
    return [line for line in content.splitlines() if variables_in(line)] if MARK.search(content) else []


def _lines_like(line: bytes, working: Path) -> list[bytes]:
    """The working file's lines that differ from `line` at its marks alone."""
    pattern = re.compile(b".+".join(map(re.escape, MARK.split(line)[::3])))
    return list(filter(pattern.fullmatch, working.read_bytes().splitlines())) if working.is_file() else []


def _is_credential(name: str) -> bool:
    return is_secret_variable(name, os.environ[name]) and not is_plain(os.environ[name])
