"""The record's copy of the source: take it, and tell whether it or the working files have changed since."""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from toolkit.config.keys import Config, data_root, split_entry
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.files import read_json, sha256_of, write_json
from toolkit.record.folder import RunFolder
from toolkit.record.formats import changed_by_variables
from toolkit.record.provenance.source_files import CODE, TOOLKIT, Tree, source_files, source_trees

MEGABYTE = 2**20
# A larger file with a config file's suffix is data.
LARGEST_CONFIG_FILE = MEGABYTE
# The module that toolkit.launch makes of a notebook's cells, and its folder in the copy. It exists nowhere else.
CELLS_MODULE, CELLS = "toolkit_notebook", "notebook"


@dataclass
class Snapshot:
    """Source files as read at one moment, by their path in the copy, such as `project/model.py`."""

    bases: dict[str, str]
    contents: dict[str, bytes]
    too_large: list[str]
    # The files whose `contents` lack a secret, each with the hash that stands for it.
    redacted: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, written: bytes, secrets: Secrets) -> None:
        """Code goes by the hash of its author's bytes, since only those may run. A config's hash omits secrets."""
        from toolkit.config.secrets import code, files  # their parsers would slow toolkit ls

        is_code = (suffix := Path(name).suffix) in CODE
        find = code.secrets_in_code if is_code and suffix != ".sh" else files.secrets_in_file
        # `secrets` has those of a notebook, and no working file could fill any other mark there.
        self.contents[name] = secrets.hide_in_file(written, None if name.startswith(f"{CELLS}/") else find)
        if self.contents[name] != written:
            self.redacted[name] = _sha256(written if is_code else self.contents[name])

    def hashes(self) -> dict[str, str]:
        return {name: _sha256(content) for name, content in self.contents.items()} | self.redacted

    def store(self, folder: RunFolder) -> None:
        """Replace the record's copy."""
        shutil.rmtree(folder.source, ignore_errors=True)
        folder.source.mkdir()
        for name, content in self.contents.items():
            (folder.source / name).parent.mkdir(parents=True, exist_ok=True)
            (folder.source / name).write_bytes(content)
        index = {"bases": self.bases, "files": self.hashes(), "too_large": self.too_large}
        stored = {name: _sha256(self.contents[name]) for name in self.redacted}
        write_json(folder.source_index, index | {"redacted": stored})


def take_snapshot(
    config: Config, project: Path, secrets: Secrets, cells: Mapping[str, bytes] | None = None
) -> Snapshot:
    """`cells` are the files that were made of a notebook, by their names."""
    data = data_root(config)
    keys = toolkit_keys(config)
    if not cells:
        require_working_files(keys.entry)
    trees = [Tree("project", project)] if cells else source_trees(keys.entry, project)
    snapshot = snapshot_of(trees, project / data if data else None, keys.source_limit_mb, secrets)
    for name, content in (cells or {}).items():
        snapshot.bases[CELLS] = str(project)
        if name.endswith(".py"):
            snapshot.add(f"{CELLS}/{name}", content, secrets)
        else:
            snapshot.contents[f"{CELLS}/{name}"] = content
    return snapshot


def require_working_files(entry: str) -> None:
    if split_entry(entry)[1] == CELLS_MODULE:
        raise ToolkitError(
            "This experiment's code came from a notebook's cells, so only its record has it. To run other code, call "
            "toolkit.launch in the notebook again. To run the recorded code, use toolkit resume, branch or reproduce."
        )


def snapshot_of(trees: list[Tree], data: Path | None, limit_mb: float, secrets: Secrets) -> Snapshot:
    snapshot, total = Snapshot({}, {}, []), 0
    for tree in trees:
        snapshot.bases[tree.name] = str(tree.base)
        for path in source_files(tree.base / tree.part, data):
            name = str(tree.name / path.relative_to(tree.base))
            size = path.stat().st_size
            if path.suffix not in CODE and size > LARGEST_CONFIG_FILE:
                snapshot.too_large.append(name)
            elif os.access(path, os.R_OK):
                total += size
                if total > limit_mb * MEGABYTE:
                    raise _too_much(tree.base, {**_sizes(snapshot), name: size}, limit_mb)
                snapshot.add(name, path.read_bytes(), secrets)
    return snapshot


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _sizes(snapshot: Snapshot) -> dict[str, int]:
    return {name: len(content) for name, content in snapshot.contents.items()}


def _too_much(base: Path, sizes: dict[str, int], limit: float) -> ToolkitError:
    by_entry: Counter[str] = Counter()
    for name, size in sizes.items():
        by_entry[name.split("/")[1]] += size
    largest = abbreviate(name for name, _ in by_entry.most_common(3))
    return ToolkitError(
        f"The code and config files in {base} exceed source_limit_mb={limit}; the largest are in: {largest}. "
        "List what is not source in .gitignore, or raise source_limit_mb."
    )


def recorded_hashes(folder: RunFolder) -> dict[str, str]:
    hashes: dict[str, str] = read_json(folder.source_index)["files"]
    return hashes


def hashes_of_copy(folder: RunFolder) -> dict[str, str]:
    files = (path for path in folder.source.rglob("*") if path.is_file())
    index = read_json(folder.source_index)
    known, redacted = index["files"], index.get("redacted", {})
    # Stray files, such as an editor's backups, cannot run; stray code can.
    found = {str(path.relative_to(folder.source)): path for path in files}
    hashes = {name: sha256_of(path) for name, path in found.items() if name in known or path.suffix in CODE}
    hashes |= dict.fromkeys(changed_by_variables(folder.source, index), "unknown")
    return {name: known[name] if digest == redacted.get(name) else digest for name, digest in hashes.items()}


def may_have_run(file: PurePath, imported: Collection[str] | None) -> bool:
    """For a Python file's path below its tree, given the top-level modules that ran, if the record knows them.

    Any of its folders may have been put on sys.path.
    """
    return imported is None or not {*file.parts[:-1], file.stem}.isdisjoint(imported)


def differing(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def copies_by_base(folder: RunFolder, project: Path) -> dict[str, str]:
    """For each folder that the run imported its code from, the copy that stands in for it."""
    bases = read_json(folder.source_index)["bases"]
    if (folder.source / "package" / "experiments").is_dir() and Path(bases["package"]).name == "toolkit":
        bases["package"] = TOOLKIT  # wherever toolkit is installed now
    copies = {name: str(folder.source.absolute() / name) for name in bases}
    places = bases | {"project": project, CELLS: copies.get(CELLS)}
    return {str(places[name]): copy for name, copy in copies.items()}
