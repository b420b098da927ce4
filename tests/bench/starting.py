"""Start a contender's ranks, and give them turns."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener
from pathlib import Path

from toolkit.launcher.placement import rank_environment

HERE = Path(__file__).parent
PEERS = ("ddp", "accelerate", "lightning")


@contextlib.contextmanager
def contender(tool, workload, ranks, scratch, folder=None, steps=10**9, workers=0, address=None, scale=1):
    """Yields its processes. Every tool gets our ranks' environment: one thread each, and the same malloc settings."""
    own = Path(tempfile.mkdtemp(dir=scratch))
    task = {"tool": tool, "workload": workload, "ranks": ranks, "steps": steps, "workers": workers, "scale": scale}
    task |= {
        "scratch": str(scratch),
        "folder": str(folder or own / "run"),
        "store": str(own / "store"),
        "address": address,
    }
    world = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    seats = [{}] if tool == "toolkit" else [world | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
    command, environment = [sys.executable, "contenders.py", json.dumps(task)], rank_environment({"threads": 1})
    with (own / "log").open("w") as log:
        processes = [
            subprocess.Popen(command, cwd=HERE, env=environment | seat, stdout=log, stderr=log) for seat in seats
        ]
    try:
        yield processes
    except BaseException:
        print((own / "log").read_text()[-3000:], file=sys.stderr)
        raise
    finally:
        for process in processes:
            process.kill()
            process.wait()


def train(*arguments, **options):
    with contender(*arguments, **options) as processes:
        assert [process.wait() for process in processes] == [0] * len(processes)


class Player:
    """A contender that stands before a step, and takes steps when told to."""

    def __init__(self, links):
        self.links = links
        self.memory = max(link.recv()[1] for link in links)

    def seconds_a_step(self, steps):
        for link in self.links:
            link.send(steps)
        seconds, memories = zip(*(link.recv() for link in self.links), strict=True)
        self.memory = max(memories)
        return max(seconds) / steps


@contextlib.contextmanager
def player(tool, workload, ranks, scratch, **options):
    address = str(Path(scratch, f"turns-{os.getpid()}-{time.monotonic_ns()}"))
    with Listener(address) as listener, contender(tool, workload, ranks, scratch, address=address, **options):
        listener._listener._socket.settimeout(300)  # a contender that failed never comes
        yield Player([listener.accept() for _ in range(ranks)])
