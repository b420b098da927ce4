"""Read and mend the end of the log that W&B's client writes offline. Its own reader can do neither.

Offline, W&B has no way to resume. A cursor of our own would run ahead of the log, which the client writes later and
without telling us, so a kill would leave a gap. Online, the server says how far it got, and none of this is used.
"""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

from toolkit.record.metrics import Row

# LevelDB's log format after a header of 7 bytes: records are cut into chunks, and no chunk crosses a block's end.
_FILE_HEADER, _BLOCK = 7, 2**15
_CHUNK_HEADER = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def _records(path: Path, first_block: int) -> Iterator[tuple[bytes, int]]:
    """Each whole record that begins in `first_block` or later, with the offset of its end."""
    with path.open("rb") as file:
        file.seek(first_block * _BLOCK or _FILE_HEADER)
        begun: bytes | None = None
        while True:
            if (left := -file.tell() % _BLOCK) < _CHUNK_HEADER.size:
                file.seek(left, os.SEEK_CUR)
            if len(header := file.read(_CHUNK_HEADER.size)) < _CHUNK_HEADER.size:
                return
            _, length, kind = _CHUNK_HEADER.unpack(header)
            if len(chunk := file.read(length)) < length or not _WHOLE <= kind <= _LAST:
                return
            begun = chunk if kind in (_WHOLE, _FIRST) else None if begun is None else begun + chunk
            if kind in (_WHOLE, _LAST) and begun is not None:
                yield begun, file.tell()
                begun = None


def _history_row(record: bytes) -> Row | None:
    items = Record.FromString(record).history.item
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items} or None


def mend_and_read_end(path: Path) -> list[Row]:
    """Cut off a record that a kill tore, so that the file can be uploaded. Returns its last rows of history."""
    size, blocks = path.stat().st_size, 2
    while True:
        first_block = max(0, size // _BLOCK - blocks)
        found = list(_records(path, first_block))
        rows = [row for record, _ in found if (row := _history_row(record))]
        if len(rows) > 1 or first_block == 0:
            break
        blocks *= 4
    if found and found[-1][1] < size:
        os.truncate(path, found[-1][1])
    return rows
