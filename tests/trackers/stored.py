"""Read back what the trackers stored."""

import json
import os
import struct
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c


def wandb_parts(run):
    return sorted(run.glob("wandb/offline-run-*/*.wandb"))


def wandb_history(run):
    return [each["item"] for each in _wandb_records(run, "history")]


def wandb_runs(run):
    return _wandb_records(run, "run")


def _wandb_records(run, kind):
    return [record[kind] for part in wandb_parts(run) for record in _inspect(part.read_bytes()) if kind in record]


@cache
def _inspect(content):
    """As W&B's own reader sees a file. It stops at a torn record."""
    if not content:  # the client has only just made it
        return []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.wandb").write_bytes(content)
        done = subprocess.run(
            [sys.executable, "-m", "wandb", "leet", "inspect", "--json", "run.wandb"],
            cwd=folder,
            env=os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def logged(row):
    """A row of W&B's history without W&B's own keys, pictures and performance."""
    return {
        name: value for name, value in row.items() if not name.startswith(("_", "output/", "pictures/", "toolkit/"))
    }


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
