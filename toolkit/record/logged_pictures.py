"""The pictures that `run.log` was given: a folder of PNG files for each name, and an index with a row for each step."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from toolkit.record.metrics import MetricsWriter, Row, rows_backwards, rows_from

PICTURES = "pictures"


class LoggedPictures:
    def __init__(self, parent: Path) -> None:
        """`parent` is a run folder, or the output folder of an evaluation."""
        self.path = parent / PICTURES
        self.index = self.path / "index.jsonl"

    def file(self, name: str, step: int) -> Path:
        """A name may hold anything, so its folder has the plain part of it and a hash."""
        plain = "-".join(re.findall(r"[A-Za-z0-9_]+", name))[:60] or "picture"
        unique = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
        return self.path / f"{plain}-{unique}" / f"step-{step:08d}.png"

    def from_step(self, first: int) -> Iterator[tuple[int, str, Path]]:
        """Each one's step, name and file. Links are left out: their targets are no part of the run."""
        for row in rows_from(self.index, first):
            for name in row["names"]:
                path = self.file(name, row["step"])
                if path.is_file() and not any(each.is_symlink() for each in (path, path.parent, self.path)):
                    yield row["step"], name, path


class PictureWriter:
    def __init__(self, parent: Path, restored_step: int) -> None:
        """The pictures of steps after `restored_step` are deleted, since those will be run again."""
        pictures = self._pictures = LoggedPictures(parent)
        kept = next((row for row, _, _ in rows_backwards(pictures.index) if row["step"] <= restored_step), None)
        self._row: Row = kept or {}
        self._index = MetricsWriter(pictures.index, kept) if pictures.index.exists() else None
        for path in pictures.path.glob(f"*/step-{'[0-9]' * 8}*.png"):
            if path.stem[5:].isdecimal() and int(path.stem[5:]) > restored_step:
                path.unlink()
        self._unsynced: list[Path] = []

    def write(self, step: int, pngs: dict[str, bytes]) -> None:
        """A second picture of one name and step replaces the first."""
        self._pictures.path.mkdir(exist_ok=True)
        for name, content in pngs.items():
            path = self._pictures.file(name, step)
            path.parent.mkdir(exist_ok=True)
            (partial := path.with_name(".partial")).write_bytes(content)
            self._unsynced.append(partial.replace(path))
        earlier = self._row["names"] if self._row.get("step") == step else []
        self._row = {"step": step, "names": list(dict.fromkeys([*earlier, *pngs]))}
        self._index = self._index or MetricsWriter(self._pictures.index)
        self._index.write(self._row)

    def take_unsynced(self) -> list[Path]:
        """The files that were written since the last call."""
        files, self._unsynced = self._unsynced, []
        return [*files, self._pictures.index] if files else []
