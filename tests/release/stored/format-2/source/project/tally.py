"""Carries many kinds of variable from step to step. No number is ever rounded, so any machine gives the same bits."""

import copy
import os
import random
import signal
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
import torch

SEEN = {"steps": 0}


@dataclass
class Ledger:
    total: int = 0
    entries: list = field(default_factory=list)


def loss_fn(model, x):
    return model(x).mean()


def main(run):
    model = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(model.weight)
    torch.nn.init.zeros_(model.bias)
    learner = run.learner("model", model, lambda params: torch.optim.SGD(params, 0.25, momentum=0.5))
    data = run.loader(torch.arange(32.0).view(16, 2), batch_size=4, micro_batch_size=2)
    average = copy.deepcopy(model).requires_grad_(False)
    count, scale, best, history, recent = 0, 1.0, None, [], deque(maxlen=2)
    coin, dice, noise = random.Random(1), np.random.default_rng(2), torch.Generator().manual_seed(3)
    ledger, faces, odd = Ledger(), Counter(), set()
    array, tensor = np.zeros(3, dtype=np.int64), torch.zeros(3)
    for step in run.steps(run.config.steps):
        run.log(learner.update(loss_fn, next(data)))
        for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
            ours.add_(theirs.detach()).mul_(0.5)
        face = (coin.getrandbits(8) + int(dice.bit_generator.random_raw())) % 6
        count, scale, best = count + face, scale / 2, max(best or (0, 0), (face, step))
        history.append(face)
        recent.append(step)
        ledger.total += count
        ledger.entries.append({"step": step, "face": face})
        faces[face] += 1
        odd |= {step} if step % 2 else set()
        array[step % 3] += face
        tensor += torch.randint(8, (3,), generator=noise)
        SEEN["steps"] += 1
        run.log(count=count, average=average.weight.sum())
        if step == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
    return {
        "numbers": [count, scale, *best, SEEN["steps"]],
        "lists": [history, list(recent), sorted(odd), sorted(map(list, faces.items()))],
        "ledger": [ledger.total, ledger.entries],
        "arrays": [array.tolist(), tensor.tolist(), average.weight.tolist()],
    }
