"""Get a copied file's bytes as its author wrote them, although the copy holds no secret."""

import contextlib
import hashlib
import os
from pathlib import Path

from toolkit.config.secrets.hiding import MARK, Secrets, reveal
from toolkit.config.secrets.rules import OWN_PREFIX, own_name
from toolkit.errors import ToolkitError
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.formats import confirmed_original, has_hashes_of_originals, variables_in
from toolkit.record.provenance.source_files import CODE

_OTHERWISE = "or run your working files with --edited-source"


def original(folder: RunFolder, name: str, working: Path) -> bytes:
    """`name` is the file's path in the copy, and `working` the user's own file. Raises if there is any doubt."""
    copy = folder.source / name
    content = copy.read_bytes()
    if not MARK.search(content):
        return content
    index = read_json(folder.source_index)
    if not has_hashes_of_originals(index):
        return confirmed_original(copy, working, _OTHERWISE)
    if name not in index["redacted"]:  # the mark is the author's own text
        return content
    if copy.suffix not in CODE:
        return reveal(content)
    candidates = [working.read_bytes()] if working.is_file() else []
    typed = _still_typed_in(b"".join(candidates))  # so that the file may be edited while its run waits
    for variables in (typed | os.environ, os.environ | typed):  # a config's secret may have the same name
        with contextlib.suppress(ToolkitError):
            candidates.append(reveal(content, variables))
    for candidate in candidates:
        if hashlib.sha256(candidate).hexdigest() == index["files"][name]:
            return candidate
    raise ToolkitError(
        f"{working} held a secret ({', '.join(variables_in(content))}), which the record lacks, and that file has "
        f"changed or is gone. Export the secret as it was, put the file back, {_OTHERWISE}."
    )


def with_typed_secrets(secrets: Secrets, folder: RunFolder, project: Path) -> Secrets:
    """With those that stand in the run's code, whose lines a traceback quotes."""
    index = read_json(folder.source_index) if folder.source_index.exists() else {}
    for tree, _, inside in (name.partition("/") for name in index.get("redacted", {})):
        working = Path(project if tree == "project" else index["bases"][tree], inside)
        if working.suffix in CODE and working.is_file():
            typed = _still_typed_in(working.read_bytes())
            secrets = secrets.with_values(((name.removeprefix(OWN_PREFIX),), value) for name, value in typed.items())
    return secrets


def _still_typed_in(working: bytes) -> dict[str, str]:
    from toolkit.config.secrets.code import secrets_in_code  # it imports YAML

    return {own_name(each.place): each.value for each in secrets_in_code(working.decode(errors="surrogateescape"))}
