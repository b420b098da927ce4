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
