"""An experiment with all that makes results depend on ranks: dropout, BatchNorm, unused parameters, augmentation."""

import copy
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import toolkit


class Samples(torch.utils.data.Dataset):
    def __init__(self, size):
        self.inputs = torch.randn(size, 8)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = random.gauss(0, 1) + np.random.normal() + torch.randn(8)
        return {"x": self.inputs[index] + 0.01 * noise, "y": self.inputs[index].sin().sum(), "id": index}


class Net(nn.Module):
    def __init__(self, branching, gain):
        super().__init__()
        self.branching, self.gain = branching, gain
        self.body = nn.Sequential(
            nn.Linear(8, 33),
            nn.BatchNorm1d(33),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.utils.spectral_norm(nn.Linear(33, 9)),
            nn.Linear(9, 1),
        )
        self.sometimes = nn.Linear(8, 1)
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        out = self.gain * self.body(x)
        return (out + self.sometimes(x) if random.random() < self.branching else out).squeeze(1)


def loss_fn(model, batch):
    error = model(batch["x"]) - batch["y"]
    return {"loss": error.square().mean(), "ids": batch["id"].double().square().mean()}


def misbehave(run, moment):
    """FAULT="ACTION MOMENT RANK" comes from the environment, so that it is no part of the experiment."""
    action, when, rank = os.environ.get("FAULT", "none never 0").split()
    if when != str(moment) or rank not in (str(run.rank), "all"):
        return
    if "FAULT_ONCE" in os.environ:
        marker = Path(os.environ["FAULT_ONCE"])
        if marker.exists():
            return
        marker.touch()
    if action == "wait":
        while not marker.stat().st_size:
            time.sleep(0.05)
        return
    if action == "raise":
        raise ValueError("planted fault")
    if action == "hang":
        (run.dir / "output" / f"hanging{run.rank}").touch()
        time.sleep(600)
    os.kill(os.getpid(), getattr(signal, action))


def die_inside_a_save(event, arguments):
    """KILL_IN_SAVE="EVENT STEP" names an audit event on the files of that step's checkpoint, or `share`."""
    wanted, step = os.environ["KILL_IN_SAVE"].split()
    # Of the renames, only the folder's own commits; and each save ends by clearing a folder that is gone.
    path = str(arguments[0]) if event == wanted else ""
    folder = path.removesuffix("/digests.json") if event == "open" else path
    if wanted == "share" and event == "open" and os.environ["RANK"] == "1":  # its part of a shared save
        folder = str(arguments[0]).rpartition("/")[0]
    if folder.endswith(f".partial-{step}") and Path(folder).exists():
        os.kill(os.getpid(), signal.SIGKILL)


def main(run: toolkit.Run):
    if "KILL_IN_SAVE" in os.environ:
        sys.addaudithook(die_inside_a_save)
    cfg = run.config
    samples = Samples(cfg.samples)
    model = Net(cfg.branching, cfg.get("gain", 1))
    learner = run.learner(
        "model",
        model,
        lambda params: torch.optim.AdamW(params, cfg.lr, weight_decay=0.1),
        schedule=lambda opt: torch.optim.lr_scheduler.MultiStepLR(opt, [30, 70], 0.5),
        clip=1.0,
    )
    average, tally = copy.deepcopy(model).eval(), {"draws": 0.0}
    run.track(average=average, tally=tally)
    data = run.loader(samples, cfg.batch_size, cfg.micro_batch_size)
    run.log(samples=len(samples))

    def validation_loss():
        losses = run.map(lambda batch: float(loss_fn(average, batch)["loss"]), samples, batch_size=16)
        return sum(losses) / len(losses)

    for step in run.steps(cfg.steps):
        misbehave(run, step)
        run.log(learner.update(loss_fn, next(data)))
        tally["draws"] += random.random() + np.random.normal() + torch.rand(()).item()
        run.log(tally)
        with torch.no_grad(), run.whole_weights():
            for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(parameter, 0.1)
            for kept, buffer in zip(average.buffers(), model.buffers(), strict=True):
                kept.copy_(buffer)
        if step % 25 == 0:
            run.log({"val/loss": validation_loss(), "bias": average.body[-1].bias})
    misbehave(run, "after")
    run.log({"final/loss": validation_loss(), "mode": run.mode, "bias": average.body[-1].bias})
