"""Which files a run has written, by its ranks' journals."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.record.folder import RunFolder

EXPECTED = "expected"


def journal_of(folder: RunFolder, rank: int | str) -> Path:
    """Takes a line before a rank first writes a file, so that no kill can make that file look like an input."""
    return folder.provenance(1).with_name(f"written-{rank}.jsonl")


def written_by(folder: RunFolder) -> dict[str, bool]:
    written: dict[str, bool] = {}
    for content in read_journals(folder).values():
        for label, late in entries(content):
            written[label] = bool(late) or written.get(label, False)
    return written


def read_journals(folder: RunFolder) -> dict[str, bytes]:
    pattern = journal_of(folder, "*")
    return {journal.name: journal.read_bytes() for journal in pattern.parent.glob(pattern.name)}


def entries(journal: bytes) -> Iterator[tuple[str, bool | str]]:
    for line in journal.splitlines():
        with contextlib.suppress(ValueError):  # torn by a power cut
            label, late = json.loads(line)
            yield label, late


def written_by_peers(folder: RunFolder) -> set[str]:
    """The runs of one experiment, such as a sweep's, may share a cache."""
    found = set[str]()
    for peer in peers_of(folder):
        with contextlib.suppress(OSError):
            found.update(written_by(peer))
    return found


def peers_of(folder: RunFolder) -> list[RunFolder]:
    name, found = folder.read_manifest().name, []
    for peer in map(RunFolder, folder.path.absolute().parent.iterdir()):
        with contextlib.suppress(ToolkitError, OSError):
            if peer.path.name != folder.path.name and peer.holds_a_run() and peer.read_manifest().name == name:
                found.append(peer)
    return found
