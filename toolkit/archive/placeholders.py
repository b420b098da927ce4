"""What stands in an archive for the author's paths. Unpacking puts the reader's own in their place."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from toolkit.config.keys import identity
from toolkit.record.checkpoints import INDEX, Checkpoint
from toolkit.record.files import read_json, sha256_of, write_json
from toolkit.record.folder import MANIFEST, RunFolder
from toolkit.record.provenance.machine import user_name
from toolkit.record.provenance.source_files import CODE

# They need no quoting in JSON, YAML or a shell.
PROJECT, HOME, USER, PYTHON = "/ANONYMOUS_PROJECT", "/ANONYMOUS_HOME", "ANONYMOUS_USER", "/ANONYMOUS_PYTHON"
# For any other name. Nothing takes its place.
NOBODY = "anonymous"
_ANY = re.compile("|".join((PROJECT, HOME, USER, PYTHON)))
# A user's own files, in the source or among inherited outputs, may be called checkpoint.json too.
_IN_A_CHECKPOINT = re.compile(r"(parent/)?(checkpoints|weights)/step-\d+/[^/]+")


def fill_in(folder: RunFolder, names: Iterable[str]) -> None:
    own = {PROJECT: str(Path.cwd()), HOME: str(Path.home()), USER: user_name(), PYTHON: sys.executable}
    in_json = {mark: json.dumps(text, ensure_ascii=False)[1:-1] for mark, text in own.items()}

    def fill(name: str) -> bool:
        values = in_json if name.endswith((".json", ".jsonl")) else own
        return rewrite(folder.part(name), lambda text: _filled(text, values))

    reseal(folder, list(filter(fill, names)))


def for_reading(text: str) -> str:
    """For text that is only shown, such as a past command line, in which the reader's paths would mislead."""
    return _filled(text, {PROJECT: ".", HOME: "~", USER: NOBODY, PYTHON: "python"})


def blocks_of(file: IO[bytes]) -> Iterator[str]:
    """Whole lines, about a megabyte at a time."""
    while lines := file.readlines(2**20):
        yield b"".join(lines).decode(errors="surrogateescape")


def rewrite(path: Path, change: Callable[[str], str]) -> bool:
    """Returns whether the text changed. If `path` is a link, its target stays as it is."""
    changed, new = False, path.with_name(f".{path.name}.new")
    with path.open("rb") as file, new.open("wb") as copy:
        for block in blocks_of(file):
            copy.write((text := change(block)).encode(errors="surrogateescape"))
            changed |= text != block
    new.replace(path)
    return changed


def reseal(folder: RunFolder, changed: list[str]) -> None:
    """Bring the record's hashes of the `changed` files up to date. No other hash moves, so damage still shows."""
    if folder.hparams.name in changed:
        manifest = read_json(folder.part(MANIFEST))
        write_json(folder.part(MANIFEST), manifest | {"identity": identity(folder.read_config())})
    if sources := [name.removeprefix("source/") for name in changed if name.startswith("source/")]:
        index = read_json(folder.source_index)
        for name in index["files"].keys() & sources:
            index["files"][name] = sha256_of(folder.source / name)
            if Path(name).suffix in CODE:  # the hash of the author's bytes, secret and all, can no longer be met
                index.get("redacted", {}).pop(name, None)
            elif name in index.get("redacted", {}):
                index["redacted"][name] = index["files"][name]
        write_json(folder.source_index, index)
    for place in {folder.part(name).parent for name in changed if _IN_A_CHECKPOINT.fullmatch(name)}:
        if (place / INDEX).exists():
            index = read_json(place / INDEX)
            del index["checksum"]
            own = (name for name in index["files"] if str((place / name).relative_to(folder.path)) in changed)
            index["files"] |= {name: sha256_of(place / name) for name in own}
            checkpoint = Checkpoint(place, index["step"])
            checkpoint.index = index
            checkpoint.amend(index["row"], index["latest"])


def _filled(text: str, values: Mapping[str, str]) -> str:
    return _ANY.sub(lambda mark: values[mark[0]], text)
