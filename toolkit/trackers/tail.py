"""Follow metrics.jsonl while rank 0 writes it."""

from pathlib import Path

from toolkit.record.metrics import Row, parse_row

_BLOCK = 2**17


class Tail:
    """The file's last row is only ever shown, not consumed, since an experiment that logs again rewrites it."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self.last: Row | None = None

    def seek(self, step: int) -> None:
        """Go to `step`'s row or a little before it, by bisection."""
        low, high = 0, self._path.stat().st_size
        with self._path.open("rb") as file:
            while high - low > _BLOCK:
                middle = file.seek((low + high) // 2)
                start = middle + len(file.readline())
                row = parse_row(file.readline())
                if row and row["step"] < step:
                    low = start
                else:
                    high = middle
        self._offset, self.last = low, None

    def read(self) -> list[Row]:
        """The next few rows that can no longer change; none once only the last is left."""
        found: list[Row] = []
        with self._path.open("rb") as file:
            begin = position = file.seek(self._offset)
            for line in file:
                if row := parse_row(line):
                    found.append(row)
                    self._offset = position
                    if position - begin > _BLOCK and len(found) > 1:
                        break
                position += len(line)
        if found:
            self.last = found.pop()
        return found
