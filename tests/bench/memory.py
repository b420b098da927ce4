"""Each backend's peak memory on four CPU ranks, through training, evaluation and saves of 100 million parameters."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

RANKS = 4
BACKENDS = {
    "`exact`": [],
    "`fsdp`": ["backend=fsdp"],
    "`ddp`": ["backend=ddp"],
    **{f"ZeRO {stage}": ["backend=deepspeed", f"deepspeed.stage={stage}"] for stage in (1, 2, 3)},
}


def main(run):
    import torch
    from torch import nn

    def build():
        return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24)))

    def loss(model, x):
        return model(x).square().mean()

    Path(run.config.notes, f"rank-{run.rank}").write_text(json.dumps([os.getpid(), kilobytes("self", "VmRSS")]))
    learner = run.learner("model", build, torch.optim.Adam, clip=1.0)
    samples = torch.randn(64, 2048)
    data = run.loader(samples, 16, 2)
    for _ in run.steps(3):
        run.log(learner.update(loss, next(data)))
    run.log({"val/loss": sum(run.map(lambda x: loss(learner.model, x), samples[:10], batch_size=2))})


def kilobytes(process, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])


def peaks(overrides, scratch):
    """For each rank, in MB above what it took before the experiment began. The kernel keeps the high-water mark."""
    folder = Path(scratch, "memory")
    folder.mkdir()
    shutil.copy(__file__, folder)
    config = {"entry": "memory.main", "notes": str(folder), "nproc": RANKS, "device": "cpu", "console": "file"}
    (folder / "memory.json").write_text(json.dumps(config | {"checkpoint": {"every": 2, "keep": 1}}))
    found = {}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "toolkit", "train", "memory.json", *overrides], cwd=folder
    ) as job:
        while job.poll() is None:
            time.sleep(0.05)
            for note in folder.glob("rank-*"):
                with contextlib.suppress(OSError, TypeError, ValueError):  # it is being written, or the rank has ended
                    process, bare = json.loads(note.read_text())
                    found[note.name] = (kilobytes(process, "VmHWM") - bare) * 1024 / 1e6
    shutil.rmtree(folder)
    assert (job.returncode, len(found)) == (0, RANKS)
    return [found[name] for name in sorted(found)]


def measure(scratch):
    for name, overrides in BACKENDS.items():
        first, *others = peaks(overrides, scratch)
        yield name, first, max(others)
