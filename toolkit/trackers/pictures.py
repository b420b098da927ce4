"""Notice the pictures that a tracker does not have yet."""

import hashlib
import io
import time
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.record.files import read_json, write_json
from toolkit.record.folder import RunFolder
from toolkit.record.pictures import pictures_of

_LARGEST_PICTURE = 32 * 2**20
# Bounds the memory that one step's pictures take. The rest wait for the next look.
_MOST_BYTES_AT_ONCE = 256 * 2**20


class PictureWatch:
    """`ledger` keeps each sent picture's hash and step, for the next process."""

    def __init__(self, folder: RunFolder, ledger: Path, held_step: int) -> None:
        self._folder, self._ledger = folder, ledger
        try:
            noted = read_json(ledger)
        except ToolkitError:
            noted = {}
        # A later step never reached the tracker, so neither did its pictures.
        self._sent = {name: entry for name, entry in noted.items() if entry["step"] <= held_step}
        self._seen: dict[str, tuple[int, int]] = {}
        self._read: dict[str, tuple[int, int]] = {}
        self._next_look = 0.0

    def look(self, ended: bool) -> dict[str, bytes]:
        """New and changed pictures. Until the run has `ended`, only those that stood still since the last look."""
        began = time.monotonic()
        if began < self._next_look and not ended:
            return {}
        found, room = {}, _MOST_BYTES_AT_ONCE
        for name, path in pictures_of(self._folder, training_only=True):
            try:
                status = path.stat()
                stamp = (status.st_size, status.st_mtime_ns)
                settled, self._seen[name] = ended or self._seen.get(name) == stamp, stamp
                if not settled or self._read.get(name) == stamp or status.st_size > min(room, _LARGEST_PICTURE):
                    continue
                content, self._read[name] = path.read_bytes(), stamp
            except OSError:  # the experiment has removed it
                continue
            if self._sent.get(name, {}).get("sha256") != hashlib.sha256(content).hexdigest() and is_whole(content):
                found[name] = content
                room -= len(content)
        # A huge output folder must not keep a core busy.
        self._next_look = began + 20 * (time.monotonic() - began)
        return found

    def note_sent(self, step: int, pictures: dict[str, bytes]) -> None:
        for name, content in pictures.items():
            self._sent[name] = {"step": step, "sha256": hashlib.sha256(content).hexdigest()}
        write_json(self._ledger, self._sent)


def is_whole(content: bytes) -> bool:
    from PIL import Image  # most runs write no picture

    try:
        Image.open(io.BytesIO(content)).load()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
    return True
