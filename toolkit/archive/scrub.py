"""Make a copy of a run folder that names nobody, and that still passes the record's own checks."""

import os
import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from pathlib import Path

from toolkit.archive.index import CODE_FOLDER, INDEX, REQUIREMENTS
from toolkit.archive.placeholders import NOBODY, PROJECT, PYTHON, for_reading, reseal, rewrite
from toolkit.archive.private import Private, is_text
from toolkit.config.hydra_job import HYDRA_JOB_FILE
from toolkit.config.secrets.hiding import MARK
from toolkit.record.checkpoints import KEPT_VALUES, TENSOR_DIGESTS
from toolkit.record.fetching import fetch, is_tensors
from toolkit.record.files import read_json, write_json
from toolkit.record.folder import MANIFEST, RunFolder
from toolkit.record.provenance.data import notes_of
from toolkit.record.provenance.machine import AFFECTS_BITS
from toolkit.record.provenance.moves import THREADS
from toolkit.record.provenance.schema import read_provenance
from toolkit.record.provenance.source_files import CODE, CONFIG

# All else in the folder is packed, such as what a run keeps of its parent.
_LEFT_OUT = re.compile(
    rf"(logs|output|summaries|wandb|{INDEX}|{REQUIREMENTS}|provenance/source-until-attempt-\d+)(/.*)?|(.*/)?\..*"
)
_KNOWN_BY_HASH = (f"{CODE_FOLDER}/", "overwritten/")
_CONFIGS = ("hparams.json", "cfgs/", "source/")


def link_parts(folder: RunFolder, steps: Collection[int], copy: RunFolder) -> list[Path]:
    """Fill `copy` with links to the files to pack. Of the checkpoints, those are the ones of `steps`.

    Returns the run's own symbolic links, which are left out since they may lead to anything.
    """
    chosen, links = {each.path for each in folder.checkpoints.newest_first() if each.step in steps}, []
    fetch(folder.path, lambda name: not is_tensors(name) or (folder.path / name).parent in chosen)

    def is_packed(path: Path) -> bool:
        is_other_checkpoint = path.parent == folder.checkpoints.path and path not in chosen
        if is_other_checkpoint or _LEFT_OUT.fullmatch(str(path.relative_to(folder.path))):
            return False
        if path.is_symlink():
            links.append(path)
            return False
        return not (path / "CACHEDIR.TAG").exists()

    for parent, folders, files in os.walk(folder.path):
        folders[:] = [name for name in folders if name != "__pycache__" and is_packed(Path(parent, name))]
        for path in (Path(parent, name) for name in files):
            if is_packed(path) and path.is_file():
                link(copy.path / path.relative_to(folder.path), path)
    return sorted(links)


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target.absolute())


def names_in(copy: RunFolder) -> Iterator[str]:
    return (str(path.relative_to(copy.path)) for path in sorted(copy.path.rglob("*")) if path.is_file())


def scrub(copy: RunFolder, private: Private, used_packages: Collection[str], redact_code: bool) -> list[str]:
    """Returns the names of the files whose text was changed."""
    _empty_the_manifest(copy, private)
    _empty_the_provenance(copy, used_packages)
    _forget_where_toolkit_lay(copy)
    _forget_the_time_zone(copy)
    _forget_the_projects_other_files(copy)
    changed = [MANIFEST]
    for name in code_with_secrets(copy) if redact_code else ():
        rewrite(copy.part(name), _without_marks)
        changed.append(name)
    for name in names_in(copy):
        path = copy.part(name)
        if name.startswith(_KNOWN_BY_HASH) or path.name == TENSOR_DIGESTS:
            continue
        with path.open("rb") as file:
            if not is_text(file.read(2**20)):
                continue
            file.seek(0)
            if needs_consent(name) and not (redact_code and any(private.in_file(name, file))):
                continue
        is_config = path.suffix in CONFIG and name.startswith(_CONFIGS)
        if rewrite(path, private.scrub_config if is_config else private.scrub):
            changed.append(name)
    reseal(copy, changed)
    return sorted(set(changed))


def code_with_secrets(copy: RunFolder) -> list[str]:
    """The files that have marks in place of secrets, and so run only for someone who knows those."""
    return [f"source/{name}" for name in read_json(copy.source_index).get("redacted", {}) if Path(name).suffix in CODE]


def needs_consent(name: str) -> bool:
    """Whether it takes --redact-code to rewrite this file. A name may be a word of the code, or of a vocabulary."""
    return not name.startswith(_KNOWN_BY_HASH) and (Path(name).suffix in CODE or name.endswith(f"/{KEPT_VALUES}.json"))


def _without_marks(text: str) -> str:
    return os.fsdecode(MARK.sub(lambda mark: NOBODY.encode() if mark[1] else b"<secret:", os.fsencode(text)))


def _empty_the_manifest(copy: RunFolder, private: Private) -> None:
    manifest = read_json(copy.part(MANIFEST))
    manifest |= {"project": PROJECT, "launch_id": None}
    manifest.pop("original_makers", None)
    ancestor = manifest
    while ancestor := ancestor.get("parent"):
        ancestor.pop("makers", None)
    for attempt in manifest["attempts"]:
        words = [Path(word).name for word in attempt["command"][:1]] + attempt["command"][1:]
        command = [for_reading(private.scrub(word)) for word in words]
        error = attempt["error"] and for_reading(private.scrub(attempt["error"]))
        attempt |= {"user": NOBODY, "host": NOBODY, "command": command, "error": error}
    # A script's interpreter would be found nowhere else.
    if manifest["argv"] and re.fullmatch(r"/.*/python[\d.]*", manifest["argv"][0]):
        manifest["argv"][0] = PYTHON
    write_json(copy.part(MANIFEST), manifest)


def _empty_the_provenance(copy: RunFolder, used_packages: Collection[str]) -> None:
    """A commit's hash, an image's name and a lab's own packages can all be looked up."""
    for number in range(1, len(copy.read_manifest().attempts) + 1):
        provenance = read_provenance(copy, number)
        provenance["git"] = None
        provenance["image"] = provenance["image"] and {"name": None, "id": provenance["image"]["id"]}
        provenance["packages"] = {name: each for name, each in provenance["packages"].items() if name in used_packages}
        if "local_packages" in provenance:
            provenance["local_packages"] = [name for name in provenance["local_packages"] if name in used_packages]
        variables = provenance["environment"].items()
        provenance["environment"] = {
            name: value for name, value in variables if AFFECTS_BITS.fullmatch(name) or name == THREADS
        }
        write_json(copy.provenance(number), provenance)


def _forget_where_toolkit_lay(copy: RunFolder) -> None:
    """A built-in experiment runs from wherever toolkit is installed by then."""
    index = read_json(copy.source_index)
    if Path(index["bases"].get("package", "")).name == "toolkit":
        write_json(copy.source_index, index | {"bases": index["bases"] | {"package": "/toolkit"}})


def _forget_the_time_zone(copy: RunFolder) -> None:
    """Unless the run asks for `${now:...}`, which a rerun must resolve as it did."""
    path, askers = copy.cfgs / HYDRA_JOB_FILE, (copy.hparams, *copy.source.rglob("*.py"))
    if path.exists() and not any(b"${now:" in each.read_bytes() for each in askers):
        job = read_json(path)
        write_json(path, job | {"started": datetime.fromisoformat(job["started"]).astimezone(UTC).isoformat()})


def _forget_the_projects_other_files(copy: RunFolder) -> None:
    """Python lists the project's folder in every run, and the names there may be anything."""
    if (path := notes_of(copy)).exists():
        write_json(path, read_json(path) | {"top": None})
