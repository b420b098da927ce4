"""An ordinary program. `lose` names something of torch._C that goes before the model is made."""

import os
import signal

import numpy as np
import torch
from torch import nn

from toolkit import ToolkitError


def main(run):
    if run.config.lose:
        delattr(torch._C, run.config.lose)
    torch.manual_seed(3)
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    learner = run.learner("model", model, lambda parameters: torch.optim.Adam(parameters, 0.02))
    data = run.loader(torch.linspace(-1, 1, 96).view(48, 2), 16, 4)
    total = 0.0
    for step in run.steps(run.config.steps):
        metrics = learner.update(lambda model, x: (model(x) - np.random.rand()).square().mean(), next(data))
        total += metrics["loss"]
        run.log(metrics, total=total, noise=np.random.default_rng().random())
        if os.environ.get("PREEMPT") == str(step):
            os.kill(os.getpid(), signal.SIGTERM)
    try:
        torch.compile(torch.sin, backend="eager")
    except ToolkitError as refusal:
        print(refusal)
