"""Get a copied file's bytes as its author wrote them, although the copy holds no secret."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from toolkit.config.secrets.hiding import MARK, reveal
from toolkit.config.secrets.rules import is_plain, is_secret_variable
from toolkit.errors import ToolkitError
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.source_files import CODE

_OTHERWISE = "or run your working files with --edited-source"


def original(folder: RunFolder, name: str, working: Path) -> bytes:
    """`name` is the file's path in the copy, and `working` the user's own file. Raises if there is any doubt."""
    copy = folder.source / name
    content = copy.read_bytes()
    if not MARK.search(content):
        return content
    index = read_json(folder.source_index)
    if "redacted" not in index:
        return _confirmed(copy, working)
    if name not in index["redacted"]:  # the mark is the author's own text
        return content
    if copy.suffix not in CODE:
        return reveal(content)
    candidates = [working.read_bytes()] if working.is_file() else []
    with contextlib.suppress(ToolkitError):
        candidates.append(reveal(content))
    for candidate in candidates:
        if hashlib.sha256(candidate).hexdigest() == index["files"][name]:
            return candidate
    raise ToolkitError(
        f"{working} held a secret ({', '.join(_variables(content))}), which the record lacks, and that file has "
        f"changed or is gone. Export the secret as it was, put the file back, {_OTHERWISE}."
    )


def changed_by_variables(folder: RunFolder) -> list[str]:
    """The first release also took plain settings for secrets. These files of its copy would now read differently."""
    index, changed = read_json(folder.source_index), []
    for name in [] if "redacted" in index else index["files"]:
        tree, _, path = name.partition("/")
        copy, working = folder.source / name, Path(index["bases"][tree], path)
        for line in _marked_lines(copy) if copy.is_file() else []:
            variables = _variables(line)
            plain = [each for each in variables if not is_secret_variable(each, os.environ.get(each, ""))]
            if plain and all(each in os.environ for each in variables):
                fitting = _lines_like(line, working)
                if fitting and reveal(line) not in fitting:
                    changed.append(f"{name} (it takes text from {', '.join(plain)}, which had another value)")
    return changed


def _confirmed(copy: Path, working: Path) -> bytes:
    """The first release kept no hash of the original, so the working file has to bear out each line with a mark."""
    for line in _marked_lines(copy):
        revealed, fitting = reveal(line), _lines_like(line, working)
        if all(map(_is_credential, _variables(line))):
            is_sure = revealed in fitting or not fitting
        else:  # the variable and the working file may have been changed together
            is_sure = revealed in fitting and working.stat().st_mtime <= copy.stat().st_mtime
        if not is_sure:
            raise ToolkitError(
                f"The record's copy of {working} takes part of its text from {', '.join(_variables(line))}, and that "
                f"may not be what first ran. Export the first value and leave the file as it was, {_OTHERWISE}."
            )
    return reveal(copy.read_bytes())


def _marked_lines(copy: Path) -> list[bytes]:
    content = copy.read_bytes()
    return [line for line in content.splitlines() if _variables(line)] if MARK.search(content) else []


def _lines_like(line: bytes, working: Path) -> list[bytes]:
    """The working file's lines that differ from `line` at its marks alone."""
    pattern = re.compile(b".+".join(map(re.escape, MARK.split(line)[::3])))
    return list(filter(pattern.fullmatch, working.read_bytes().splitlines())) if working.is_file() else []


def _variables(content: bytes) -> list[str]:
    return sorted({mark[1].decode() for mark in MARK.finditer(content) if mark[1]})


def _is_credential(name: str) -> bool:
    return is_secret_variable(name, os.environ[name]) and not is_plain(os.environ[name])
