"""Give a tracker each row and picture that it lacks, once."""

from pathlib import Path

from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row
from toolkit.trackers.pictures import PictureWatch
from toolkit.trackers.protocol import ALIVE, Tracker, tell
from toolkit.trackers.tail import Tail


class Feed:
    def __init__(self, folder: RunFolder, tracker: Tracker, ledger: Path) -> None:
        self._folder, self._tracker = folder, tracker
        # Rows up to this one are passed over. The tracker, not a note of ours, says how far it got.
        self._held: Row = tracker.held or {"step": -1}
        self._tail = Tail(folder.metrics)
        self._tail.seek(self._held["step"])
        self._watch = PictureWatch(folder, ledger, self._held["step"])
        # Each waits for the row that was the newest when it appeared.
        self._pictures: dict[str, bytes] = {}

    def advance(self, ended: bool) -> None:
        """Once the run has `ended`, its last row is final too."""
        while True:
            while rows := self._tail.read():
                for row in rows:
                    if not self._offer(row):
                        break
                tell(ALIVE)
            self._pictures |= self._watch.look(ended)
            if not (ended and self._tail.last) or self._offer(self._tail.last):
                break
        self._tracker.flush()

    def _offer(self, row: Row) -> bool:
        """Returns False if the tail was moved back."""
        step = row["step"]
        if step < self._held["step"]:
            return True
        values = self._tracker.keeps(row)
        if step == self._held["step"]:
            if self._was_run_again_differently(values):
                self._rewind()
                return False
            # Only what the experiment added after its loop. repr, since NaN differs from itself.
            values = {
                name: value
                for name, value in values.items()
                if value != self._held.get(name) and repr(value) != repr(self._held.get(name))
            }
            if not (values or self._pictures):
                return True
        pictures, self._pictures = self._pictures, {}
        if pictures:
            self._watch.note_sent(step, pictures)
        self._tracker.send(step, values, pictures)
        return True

    def _was_run_again_differently(self, values: Row) -> bool:
        fingerprints = {self._held.get("fingerprint"), values.get("fingerprint")}
        return None not in fingerprints and len(fingerprints) > 1

    def _rewind(self) -> None:
        """A resume changed steps that the tracker has. The record is the truth, so they are sent again."""
        resumes = [each for each in self._folder.read_manifest().attempts if each.from_step < self._held["step"]]
        changed = [each for each in resumes if each.changes] or resumes
        self._held = {"step": changed[-1].from_step + 1 if changed else -1}
        self._tail.seek(self._held["step"])
