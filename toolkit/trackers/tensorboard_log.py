"""Cut the end off an event file, and read what then comes last.

TensorBoard's public way to resume, a restart event, leaves the old steps in the file, where every reader that ignores
that event finds them twice. A cursor of our own would not do either, since a kill can land between it and the event.
"""

import os
import struct
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event

# A record is its length and that length's checksum, the event, and the event's checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), 4


def cut_and_read_end(path: Path, last_valid: float) -> list[Any]:
    """Drop the events after the step `last_valid`, and one that a kill tore. Returns those of the last step left."""
    end, size = 0, path.stat().st_size
    last: list[Any] = []
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length = _HEADER.unpack(header)[0]
            if not 0 < length <= size - file.tell() - _FOOTER:
                break
            try:
                event = Event.FromString(file.read(length + _FOOTER)[:length])
            except DecodeError:
                break
            if event.step > last_valid:
                break
            if event.HasField("summary"):
                last = [*last, event] if last and last[0].step == event.step else [event]
            end = file.tell()
    if end < size:
        os.truncate(path, end)
    return last
