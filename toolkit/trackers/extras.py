"""What goes to a tracker beside a row of metrics: the step's performance, and the pictures that it logged."""

import hashlib
from collections import defaultdict
from itertools import takewhile
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.record.files import read_json, write_json
from toolkit.record.folder import RunFolder
from toolkit.record.logged_pictures import PICTURES, LoggedPictures
from toolkit.record.metrics import Row, rows_from
from toolkit.record.performance import FIGURES, performance_file
from toolkit.trackers.pictures import is_whole
from toolkit.trackers.protocol import Picture


class Extras:
    """Rank 0 has written all of a step's before it writes the next row. `ledger` keeps each name's newest picture."""

    def __init__(self, folder: RunFolder, ledger: Path) -> None:
        self._folder, self._ledger = folder, ledger
        try:
            self._sent: dict[str, tuple[int, str]] = read_json(ledger)
        except ToolkitError:
            self._sent = {}
        self._performance: dict[int, Row] = {}
        self._files: dict[int, dict[str, Path]] = {}

    def load(self, first: int, last: int) -> None:
        """Look up these steps, for the calls that follow."""
        measured = takewhile(lambda row: row["step"] <= last, rows_from(performance_file(self._folder), first))
        self._performance = {row["step"]: row for row in measured}
        self._files = defaultdict(dict)
        logged = LoggedPictures(self._folder.path).from_step(first)
        for step, name, path in takewhile(lambda each: each[0] <= last, logged):
            self._files[step][name] = path

    def performance(self, step: int) -> Row:
        row = self._performance.get(step, {})
        return {f"toolkit/{name}": row[name] for name in FIGURES if name in row}

    def take_pictures(self, step: int, is_held: bool) -> list[Picture]:
        """If the tracker holds the step, only those that came after it was sent."""
        found = []
        for name, path in self._files.get(step, {}).items():
            content = path.read_bytes()
            digest = hashlib.sha256(content).hexdigest()
            sent_step, sent_digest = self._sent.get(name, (-1, ""))
            was_sent = is_held and (sent_step > step or (sent_step, sent_digest) == (step, digest))
            if not was_sent and is_whole(content):
                self._sent[name] = step, digest
                found.append(Picture(PICTURES, name, ".png", content))
        if found:
            write_json(self._ledger, self._sent)
        return found
