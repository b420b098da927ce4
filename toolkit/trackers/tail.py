"""Follow metrics.jsonl while rank 0 writes it."""

from itertools import islice
from pathlib import Path

from toolkit.record.metrics import Row, offset_before, rows_forwards

_MOST_ROWS_AT_ONCE = 1000


class Tail:
    """The file's last row is only ever shown, not consumed, since an experiment that logs again rewrites it."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self.last: Row | None = None

    def seek(self, step: int) -> None:
        """Go to the row before `step`'s."""
        self._offset, self.last = offset_before(self._path, step), None

    def read(self) -> list[Row]:
        """The next few rows that can no longer change; none once only the last is left."""
        found = list(islice(rows_forwards(self._path, self._offset), _MOST_ROWS_AT_ONCE))
        if found:
            self.last, self._offset, _ = found.pop()
        return [row for row, _, _ in found]
