"""Read back what the trackers stored."""

import struct

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c
from wandb.proto.wandb_internal_pb2 import Record

from toolkit.trackers.wandb_log import history_row, records


def wandb_parts(run):
    return sorted(run.glob("wandb/offline-run-*/*.wandb"))


def wandb_history(run):
    return [row for part in wandb_parts(run) for record, _ in records(part) if (row := history_row(record))]


def wandb_runs(run):
    parsed = (Record.FromString(record) for part in wandb_parts(run) for record, _ in records(part))
    return [record.run for record in parsed if record.HasField("run")]


def logged(row):
    """A row of W&B's history without W&B's own keys and without pictures."""
    return {name: value for name, value in row.items() if not name.startswith(("_", "output/"))}


def events(run):
    """The events with values, in the order in which TensorBoard reads them. Every record must be sound."""
    found = []
    for path in sorted(run.glob("summaries/*tfevents*")):
        with path.open("rb") as file:
            while header := file.read(8):
                assert struct.unpack("<I", file.read(4))[0] == masked_crc32c(header)
                content = file.read(struct.unpack("<Q", header)[0])
                assert struct.unpack("<I", file.read(4))[0] == masked_crc32c(content)
                found.append(Event.FromString(content))
    return [event for event in found if event.HasField("summary")]


def scalars(run, tag):
    return [(event.step, each.simple_value) for event in events(run) for each in event.summary.value if each.tag == tag]
