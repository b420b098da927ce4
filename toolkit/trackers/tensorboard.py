"""TensorBoard's event files in summaries/: one file for each attempt, and one event for each step."""

import io
import math
import re
import struct
import time
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

from toolkit.record.folder import RunFolder
from toolkit.record.metrics import Row
from toolkit.record.values import as_number
from toolkit.trackers.protocol import Picture
from toolkit.trackers.tensorboard_log import cut_and_read_end

_OUR_FILE = re.compile(r"events\.out\.tfevents\.\d+\.attempt-(\d+)")
_FLOAT32 = struct.Struct("f")


class EventFiles:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        attempts = folder.read_manifest().attempts
        self._attempt = len(attempts)
        self._writer: Any = None
        self.held: Row | None = None
        folder.summaries.mkdir(exist_ok=True)
        names = filter(None, (_OUR_FILE.fullmatch(path.name) for path in folder.summaries.iterdir()))
        for attempt, name in sorted((int(name[1]), name[0]) for name in names):
            # Later attempts ran the steps after their checkpoints again, or never reached them.
            last_valid = min((later.from_step for later in attempts[attempt:]), default=math.inf)
            self._note_as_held(cut_and_read_end(folder.summaries / name, last_valid))

    def keeps(self, row: Row) -> Row:
        numbers = ((name, as_number(value)) for name, value in row.items() if name != "step")
        return {name: _as_float32(number) for name, number in numbers if number is not None}

    def send(self, step: int, values: Row, pictures: list[Picture]) -> None:
        if self._writer is None:
            self._begin_file()
        event = Event(wall_time=time.time(), step=step)
        event.summary.SetInParent()
        for name, value in values.items():
            event.summary.value.add(tag=name.encode(errors="replace").decode(), simple_value=value)
        for picture in pictures:
            event.summary.value.add(tag=picture.name.encode(errors="replace").decode(), image=_image(picture.content))
        self._writer.write(event.SerializeToString())

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self, status: str) -> None:
        if self._writer:
            self._writer.close()

    def _begin_file(self) -> None:
        # TensorBoard reads files in the order of their names, and the writer would empty a file that exists.
        second = int(time.time())
        while (path := self._folder.summaries / f"events.out.tfevents.{second}.attempt-{self._attempt}").exists():
            second += 1
        self._writer = RecordWriter(str(path))
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        # Tells a TensorBoard that is open to forget the steps that were cut from under it.
        first_new = self.held["step"] + 1 if self.held else 0
        restart = Event(wall_time=time.time(), step=first_new, session_log=SessionLog(status=SessionLog.START))
        self._writer.write(restart.SerializeToString())

    def _note_as_held(self, events: list[Any]) -> None:
        for event in events:
            values = {each.tag: each.simple_value for each in event.summary.value if each.HasField("simple_value")}
            earlier = self.held if self.held and self.held["step"] == event.step else {}
            self.held = earlier | values | {"step": event.step}


def _as_float32(number: float) -> float:
    try:
        return float(_FLOAT32.unpack(_FLOAT32.pack(number))[0])
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _image(content: bytes) -> dict[str, Any]:
    from PIL import Image  # most runs write no picture

    picture = Image.open(io.BytesIO(content))
    if picture.format not in ("PNG", "JPEG", "GIF"):
        picture.convert("RGBA").save(converted := io.BytesIO(), "PNG")
        content = converted.getvalue()
    return {"width": picture.width, "height": picture.height, "colorspace": 4, "encoded_image_string": content}
