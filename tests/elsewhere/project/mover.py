"""A small run. `DRIFT` names what comes out otherwise, as it might with another numpy, Python or library."""

import math
import os
import signal

import numpy as np
import torch


def drift(what):
    return float(os.environ.get("BY", 1e-3)) if os.environ.get("DRIFT") == what else 0.0


class Samples:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return np.float32((np.arange(4) + index) % 7 / 8 + drift("batches"))


def rate(step):
    value = 1 / (1 + step / 8)
    return math.nextafter(value, 2) if drift("rates") else value


def main(run):
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
    learner = run.learner(
        "model",
        model,
        lambda params: torch.optim.AdamW(params, 2**-7),
        schedule=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, rate),
    )
    table = torch.full((4, 4), 0.5 + drift("table"))
    data, held_out = run.loader(Samples(), 8, 4), run.loader(table, 4, 4)
    average = torch.zeros(4, device=run.device)

    def loss(model, x):
        return (model(x) * (1 + drift("formula")) - x.square()).square().mean()

    for step in run.steps(run.config.steps):
        if step % run.config.update_every == 0:
            run.log(loss=learner.update(loss, next(data))["loss"])
        average = (average + model[2].bias.detach()) / 2
        if str(step) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)
        if str(step) == os.environ.get("KILL_AT"):
            kill_after_the_save(run, step)
    return {"score": run.map(lambda x: loss(model, x).item(), next(held_out))[0] + drift("score")}


def kill_after_the_save(run, step):
    every = run.config.checkpoint.every
    while not (run.dir / "checkpoints" / f"step-{(step - 1) // every * every:08d}").exists():
        os.sched_yield()
    os.kill(os.getpid(), signal.SIGKILL)
