"""One attempt at a run without torch: `python attempt.py CODE [resume]` runs CODE under a real DataWatch.

The first `record()` in CODE stands for the loop's start, and each later one for a checkpoint.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from toolkit.checks.inputs import seccomp
from toolkit.checks.inputs.watch import DataWatch
from toolkit.errors import ToolkitError
from toolkit.protocol.job import TRAIN, Job
from toolkit.record.folder import LOCK, Manifest, RunFolder


def outside(command):
    """Has the test run a shell command while this run is live."""
    print(command, flush=True)
    sys.stdin.readline()


folder = RunFolder(Path("run").absolute())
folder.path.mkdir(exist_ok=True)
folder.make_subfolders()
(folder.path / LOCK).touch()
folder.write_manifest(Manifest("id", "name", "now", "identity", "exact", str(Path.cwd())))
config = json.loads(os.environ["CONFIG"])
folder.hparams.write_text(json.dumps(config))
job = Job(
    mode=TRAIN,
    config=config,
    run_dir=str(folder.path),
    output_dir=str(folder.output),
    log_dir=str(folder.logs),
    project=str(Path.cwd()),
    source_copies={},
    device="cpu",
    world_size=1,
    checkpoint=str(folder.checkpoints.path / "step") if sys.argv[2:] else None,
)
seccomp.LISTENER = os.environ.get("BEFORE_THE_LISTENER", "") + seccomp.LISTENER
world = SimpleNamespace(rank=0, gather=lambda purpose, value: [value])
context = SimpleNamespace(job=job, world=world, step=1, notify=sys.stderr.write, accept_change=None)
watch = DataWatch(context)
names = {"record": watch.record, "outside": outside, "Path": Path, "os": os, "sys": sys, "time": time}
try:
    exec(sys.argv[1], names | {"sh": lambda command: subprocess.run(command, shell=True, check=True)})
    context.step = None
    watch.record()
except ToolkitError as error:
    sys.exit(f"stopped: {error}")
