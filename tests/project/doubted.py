"""Sends the events with which the checks report what they cannot settle, so that a test can choose them."""

import os
import signal

import torch

from toolkit.protocol.events import Doubt, NeedsOneRank


def main(run):
    learner = run.learner("model", torch.nn.Linear(1, 1), lambda params: torch.optim.SGD(params, 0.01))
    data = run.loader(torch.arange(6.0)[:, None], 6, 2)
    for step in run.steps(run.config.steps):
        if run.rank == run._context.world.size - 1:
            event = {"doubt": Doubt, "one": NeedsOneRank}[run.config.event]
            run._context.events.send(event(f"doubted.py:7: the line, with {run.config.api_key}"))
        scale = run._context.world.size if run.config.scaled else 1
        run.log(learner.update(lambda model, x, scale=scale: scale * (model(x) - x).square().mean(), next(data)))
        if step == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
