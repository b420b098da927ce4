"""Give a tracker each row and picture that it lacks, once."""

from pathlib import Path

from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row
from toolkit.trackers.extras import Extras
from toolkit.trackers.pictures import PictureWatch
from toolkit.trackers.protocol import ALIVE, Picture, Tracker, tell
from toolkit.trackers.tail import Tail


class Feed:
    def __init__(self, folder: RunFolder, tracker: Tracker, ledger: Path) -> None:
        self._folder, self._tracker = folder, tracker
        # The tracker, not a note of ours, says how far it got. Rows before the first are passed over.
        self._held: Row = tracker.held or {"step": -1}
        self._first: int = self._held["step"]
        self._tail = Tail(folder.metrics)
        self._tail.seek(self._first)
        self._extras = Extras(folder, ledger.with_stem("logged-pictures"))
        self._watch = PictureWatch(folder, ledger, self._held["step"])
        # Each waits for the row that was the newest when it appeared.
        self._pictures: dict[str, bytes] = {}

    def advance(self, ended: bool) -> None:
        """Once the run has `ended`, its last row is final too."""
        while True:
            while rows := self._tail.read():
                self._offer_all(rows)
                tell(ALIVE)
            self._pictures |= self._watch.look(ended)
            if not (ended and self._tail.last) or self._offer_all([self._tail.last]):
                break
        self._tracker.flush()

    def _offer_all(self, rows: list[Row]) -> bool:
        """Returns False if the tail was moved back."""
        self._extras.load(rows[0]["step"], rows[-1]["step"])
        return all(self._offer(row) for row in rows if row["step"] >= self._first)

    def _offer(self, row: Row) -> bool:
        step = row["step"]
        is_held = step == self._held["step"]
        # A step that was run again took another time, which is no reason to send it twice.
        values = self._tracker.keeps(row if is_held else self._extras.performance(step) | row)
        if is_held:
            if self._was_run_again_differently(values):
                self._rewind()
                return False
            # Only what the experiment added after its loop. repr, since NaN differs from itself.
            values = {
                name: value
                for name, value in values.items()
                if value != self._held.get(name) and repr(value) != repr(self._held.get(name))
            }
        written, self._pictures = self._pictures, {}
        if written:
            self._watch.note_sent(step, written)
        pictures = [Picture("output", name, Path(name).suffix.lower(), content) for name, content in written.items()]
        pictures += self._extras.take_pictures(step, is_held)
        if values or pictures or not is_held:
            self._tracker.send(step, values, pictures)
        return True

    def _was_run_again_differently(self, values: Row) -> bool:
        fingerprints = {self._held.get("fingerprint"), values.get("fingerprint")}
        return None not in fingerprints and len(fingerprints) > 1

    def _rewind(self) -> None:
        """A resume changed steps that the tracker has. The record is the truth, so they are sent again."""
        resumes = [each for each in self._folder.read_manifest().attempts if each.from_step < self._held["step"]]
        changed = [each for each in resumes if each.changes] or resumes
        self._held, self._first = {"step": -1}, changed[-1].from_step + 1 if changed else 0
        self._tail.seek(self._first)
