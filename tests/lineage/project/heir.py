"""A small experiment whose result depends on all that a child may inherit."""

import copy
import os
import signal
import time

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, cfg.width), nn.BatchNorm1d(cfg.width), nn.Dropout(0.1))
        self.head = nn.Linear(cfg.width, cfg.classes)

    def forward(self, x):
        return self.head(self.body(x))


def build(cfg):
    if cfg.form == "lora":
        from peft import LoraConfig, get_peft_model

        return get_peft_model(Net(cfg), LoraConfig(r=2, target_modules=["head"]))
    parts = {"plain": 0, "wrapped": 1, "twice": 2}[cfg.form]
    return Wrapper([Net(cfg) for _ in range(parts)]) if parts else Net(cfg)


class Wrapper(nn.ModuleList):
    def forward(self, x):
        return sum(each(x) for each in self)


def main(run):
    cfg = run.config

    def optimizer(params):
        if cfg.backend == "exact" and run.is_main:
            torch.save(params[0].detach(), run.output_dir / "optimized.pt")
        return torch.optim.AdamW(params, cfg.optimizer.lr)

    learner = run.learner(cfg.name, lambda: build(cfg), optimizer)
    model = learner.model
    with run.whole_weights():
        first = {name: each.detach().clone() for name, each in model.state_dict().items()}
    if run.is_main:
        torch.save(first, run.output_dir / "first.pt")
    # No checkpoint holds this, so a resume must find the initial weights again.
    anchor = sum(float(each.sum()) for each in copy.deepcopy(first).values()) / 100
    data = run.loader(torch.randn(64, 4), batch_size=16, micro_batch_size=4)
    drift = 0.0
    for step in run.steps(cfg.steps):
        if os.environ.get("KILL_AT") == str(step):
            os.kill(os.getpid(), signal.SIGKILL)
        if cfg.lr < 0.002 and "FAIL" in os.environ:
            raise ValueError("planted fault")
        time.sleep(float(os.environ.get("PAUSE", 0)))
        drift += 0.01
        run.log(learner.update(lambda model, x, aim=anchor + drift: (model(x) - aim).square().mean(), next(data)))
        if step % 2 == 0:
            run.log({"val/loss": abs(step - 4) + cfg.lr})
    return {"best": run.load_best()}
