"""A small experiment whose bits depend on dropout, on its length and on `run.debug`. FAULT makes it misbehave."""

import os
import time
from pathlib import Path

import torch
from torch import nn


def loss_fn(model, batch):
    x, y = batch
    error = model(x) - y
    return error.square().mean()


def misbehave(model, step):
    fault = os.environ.get("FAULT", "")
    if fault == f"raise {step}":
        wrong = torch.ones(5)
        model(wrong)
    if fault == f"pdb {step}":
        import pdb

        pdb.set_trace()
    if fault == "breakpoint" and step > 5:
        breakpoint()
    if fault == f"spin {step}":
        print("spinning", flush=True)
        while fault:
            time.sleep(0.01)


def main(run):
    inputs = torch.randn(48, 4)
    dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    data = run.loader(dataset, 12, 2, workers=run.config.get("own_workers"))
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    learner = run.learner("model", model, lambda params: torch.optim.Adam(params, 0.01))
    for step in run.steps(run.config.steps):
        misbehave(model, step)
        scale = float(torch.rand(())) + run.debug + run.config.steps
        metrics = learner.update(lambda model, batch, scale=scale: scale * loss_fn(model, batch), next(data))
        run.log(metrics)
        if run.is_main:
            Path("notes.txt").write_text(f"{step} {run.repeating}")
            (run.output_dir / "last.txt").write_text(f"{step} {run.repeating}")
