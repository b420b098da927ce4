"""Turn an archive back into a run folder. Only plain files that its index lists are written, and only in there."""

import hashlib
import os
import shutil
import tempfile
import unicodedata
import zipfile
from contextlib import closing
from pathlib import Path

from pydantic import ValidationError

from toolkit.archive.formats import UNREADABLE, Member, read_archive
from toolkit.archive.index import ARCHIVE_FORMAT, INDEX, File, Index
from toolkit.archive.placeholders import fill_in
from toolkit.config.paths import Place, Url
from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.files import link_or_copy
from toolkit.record.folder import RunFolder

_LARGEST_INDEX, _MOST_FILES = 2**25, 50_000
# An archive may unpack to this many bytes, and this many more for each of its own.
_FREE_BYTES, _MOST_GROWTH = 2**28, 100


def unpack(archive: Place, target: Path) -> None:
    """`target` appears only once all of it is written and checked."""
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise ToolkitError(f"{target} exists and is no empty folder. Give a new one.")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".toolkit-unpack-", dir=target.parent) as scratch:
        folder = RunFolder(Path(scratch, "run"))
        _fetch_all(archive, folder) if isinstance(archive, Url) else _read_all(archive, folder)
        # Last, so that verify takes the outputs for deleted, and makes them again where a replay needs them.
        folder.make_subfolders()
        folder.path.replace(target)


def _read_all(archive: Path, folder: RunFolder) -> None:
    try:
        index = _extract(archive, folder.path)
        fill_in(folder, index.scrubbed)
    except (*UNREADABLE, LookupError, TypeError, FileExistsError, NotADirectoryError) as error:
        raise _damaged(archive, str(error).splitlines()[0].rstrip(":") if str(error) else repr(error)) from None
    if not folder.holds_a_run():
        raise _damaged(archive, "it holds no run")


def _fetch_all(url: Url, folder: RunFolder) -> None:
    from toolkit.store.run import StoredRun

    StoredRun(url).copy_to(folder.path)


def index_in(content: bytes, origin: Path) -> Index:
    try:
        index = Index.model_validate_json(content)
    except ValidationError as error:
        fault = error.errors()[0]
        raise _damaged(origin, f"{' '.join(map(str, (INDEX, *fault['loc'][:2])))}: {fault['msg']}") from None
    if index.format > ARCHIVE_FORMAT:
        raise ToolkitError(
            f"{origin} has format {index.format}, and this toolkit reads up to {ARCHIVE_FORMAT}. Upgrade toolkit."
        )
    return index


def require_plausible_size(index: Index, own_size: int, archive: Path) -> None:
    most = _FREE_BYTES + _MOST_GROWTH * own_size
    if len(index.files) > _MOST_FILES or _bytes_in(index) > most:
        raise ToolkitError(
            f"{archive} is too large: it unpacks to {len(index.files):,} files of {_bytes_in(index) / 1e6:,.0f} MB, "
            f"and the limits for a file of its size are {_MOST_FILES:,} and {most / 1e6:,.0f} MB. Pack the run as a "
            ".zip file with fewer checkpoints."
        )


def _extract(archive: Path, target: Path) -> Index:
    """The order of the members is free, and any that the index lacks are passed over, as other programs add some."""
    top, content = _find_index(archive)
    index = index_in(content, archive)
    require_plausible_size(index, archive.stat().st_size, archive)
    if _bytes_in(index) > shutil.disk_usage(target.parent).free:
        raise ToolkitError(
            f"{archive} unpacks to {_bytes_in(index) / 1e6:,.0f} MB, which {target.parents[1]} has no room for. "
            "Free some space, or set TMPDIR to a larger disk."
        )
    target.mkdir()
    (target / INDEX).write_bytes(content)
    awaited = {_key(top + name): name for name, file in index.files.items() if not file.same_as}
    findings = RunFolder(target).findings
    with closing(read_archive(archive)) as members:
        for member in members:
            name = awaited.pop(_key(member.name), None)
            # verify adds to this file, also in a folder that was unzipped by hand.
            if member.content and _key(member.name) == _key(top + findings.name) and member.size <= _LARGEST_INDEX:
                findings.write_bytes(member.content.read())
            elif name and not _write(member, index.files[name], target / name):
                raise _damaged(archive, f"{name} does not match its checksum")
    if awaited:
        raise _damaged(archive, f"it lacks {abbreviate(awaited.values())}")
    if {*index.scrubbed, *(file.same_as for file in index.files.values() if file.same_as)} - index.files.keys():
        raise _damaged(archive, f"{INDEX} names files that it does not list")
    for name, file in index.files.items():
        if file.same_as:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(target / file.same_as, target / name)
    return index


def _find_index(archive: Path) -> tuple[str, bytes]:
    """The outermost index, and the folders that wrap it."""
    found: list[tuple[str, bytes]] = []
    with closing(read_archive(archive)) as members:
        for place, member in enumerate(members):
            name = _key(member.name)
            if member.content and name.rpartition("/")[2] == INDEX and member.size <= _LARGEST_INDEX:
                found.append((name.removesuffix(INDEX), member.content.read()))
                found = sorted(found, key=lambda each: each[0].count("/"))[:2]
                if place == 0 and name.count("/") == 1 and not zipfile.is_zipfile(archive):
                    break  # as pack wrote it, so a tar file need not be read twice
    if not found:
        raise _damaged(archive, f"it has no {INDEX}")
    if len(found) > 1 and found[0][0].count("/") == found[1][0].count("/"):
        raise ToolkitError(f"{archive} holds several runs, such as {found[0][0]} and {found[1][0]}. Zip each alone.")
    return found[0]


def _key(name: str) -> str:
    """tar may put `./` before a name, and macOS splits its accents from their letters."""
    return unicodedata.normalize("NFC", name.removeprefix("./"))


def _write(member: Member, file: File, path: Path) -> bool:
    """Returns whether the member is the file that the index describes."""
    if member.content is None or member.size != file.size:
        return False
    digest = hashlib.sha256()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as copy:
        while block := member.content.read(2**20):
            digest.update(block)
            copy.write(block)
    return digest.hexdigest() == file.sha256


def _bytes_in(index: Index) -> int:
    """A shared file is a link, unless filling in its placeholders makes a copy of it."""
    scrubbed = set(index.scrubbed)
    return sum(file.size for name, file in index.files.items() if not file.same_as or name in scrubbed)


def _damaged(archive: Path, why: str) -> ToolkitError:
    return ToolkitError(
        f"{archive} is damaged, or is not a run that toolkit pack wrote ({why}). Copy or download it again, or give "
        "a run's folder."
    )
