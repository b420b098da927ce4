"""Tensors that are not plain ones: an int8 layer of torchao, and sparse and complex128 state."""

import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_


def main(run):
    frozen = nn.Sequential(nn.Linear(32, run.config.width)).requires_grad_(False)
    quantize_(frozen, Int8WeightOnlyConfig())
    learner = run.learner("model", nn.Sequential(nn.Linear(4, 32), frozen), lambda all_: torch.optim.Adam(all_, 0.1))
    state = {"phase": torch.ones(2, dtype=torch.complex128), "graph": torch.eye(3).to_sparse()}
    run.track(state=state)
    data = run.loader(torch.randn(16, 4), 8, 4)
    for step in run.steps(run.config.steps):
        run.log(learner.update(lambda model, batch: model(batch).square().mean(), next(data)))
        state["phase"] *= 0.5 + 1j
        state["graph"] = state["graph"] * 2
        if step == 1:
            frozen[0].weight.qdata[0] = 7
        run.log(phase=state["phase"].imag.sum(), graph=state["graph"].sum())
