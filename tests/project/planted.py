"""An experiment with a fault planted in it, which `fault` picks."""

import json
import os
import time
from pathlib import Path

import numpy as np
import torch


def main(run):
    fault, scale = run.config.fault, json.loads(Path("cfgs/scale.json").read_text())
    targets = torch.tensor(np.loadtxt("../targets.txt"), dtype=torch.float32)
    learner = run.learner("model", torch.nn.Linear(1, 1), lambda params: torch.optim.Adam(params, 0.1))
    data = run.loader(targets[:, None], 6, 2)

    def loss_fn(model, batch):
        if fault == "generator" and run.step >= 3:
            batch = batch + torch.tensor(np.random.default_rng().normal())  # planted: generator
        loss = scale * (model(batch) - batch).square().mean()
        if fault == "clock" and run.step >= 5:
            loss = loss * (1 + time.time() % 1)  # planted: clock
        return loss * float(os.environ.get("HIDDEN_FACTOR", 1))

    for _ in run.steps(run.config.steps):
        run.log(learner.update(loss_fn, next(data)))
        if Path("out").is_dir():
            torch.save(learner.model.state_dict(), "out/last.pt")
        if run.step == int(os.environ.get("HIDDEN_BUDGET", 0)):
            break


def by_hand(run):
    model = torch.nn.Linear(1, 1)
    run.track(model=model)
    for _ in run.steps(run.config.steps):
        model.weight.data += np.random.default_rng().normal()
