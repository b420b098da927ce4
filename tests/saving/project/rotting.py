"""A bit of the frozen weights' file flips during the run, and the file keeps its time."""

import os
import time

import torch
from torch import nn

from toolkit.core.checkpoint import shared_files


def flip_a_bit(checkpoint):
    while not checkpoint.exists():
        time.sleep(0.01)
    path = max(checkpoint.glob("*.safetensors"), key=os.path.getsize)
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def main(run):
    if run.config.reading == "aside":
        shared_files.READ_AT_ONCE = 0
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 800_000).requires_grad_(False))
    learner = run.learner("model", model, torch.optim.Adam)
    for step in run.steps(run.config.steps):
        learner.update(lambda model, x: model(x).mean(), [torch.ones(1, 2)] * 2)
        if step == run.config.flip_at and run.is_main:
            flip_a_bit(run.dir / "checkpoints" / f"step-{step - 1:08d}")
        if reader := run._state._saver._shared_files._reader:
            reader.join()
