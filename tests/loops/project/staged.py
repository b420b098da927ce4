"""Programs of several loops."""

import copy
import os

import torch
from torch import nn
from tqdm import tqdm


def loss(model, x):
    return (model(x) - x.sin()).square().mean()


def small():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 3))


def awkward(run):
    """Steps 1 to 5 end by a break, and their best is step 2. A loop without steps, 6 to 9, and 10 to 13 follow."""
    lr, steps, model, seen = run.config.get("lr", 0.01), run.config.get("steps", 4), small(), []
    learner = run.learner(
        "model",
        model,
        lambda params: torch.optim.Adam(params, lr),
        schedule=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )
    data = run.loader(torch.randn(64, 3), 12, 4)
    for step in run.steps(100):
        run.log(learner.update(loss, next(data)), **{"val/loss": abs(step - 2)})
        seen.append(step)
        if step == 5:
            break
    for _ in run.steps(0):
        pass
    run.log(best=run.load_best(), draw=torch.rand(()))
    if run.is_main and not run.repeating:
        print("between the loops")
    teacher, noise = copy.deepcopy(model).eval().requires_grad_(False), torch.randn(3)
    for fold in range(2):
        if fold:
            learner = run.learner("model", small(), torch.optim.Adam)
            data = run.loader(torch.randn(64, 3), 12, 4)
        run.track(tally=(tally := {"sum": torch.zeros(())}))
        for count, step in enumerate(tqdm(run.steps(steps), disable=True), 1):
            metrics = learner.update(
                lambda model, x: loss(model, x + noise) + (model(x) * teacher(x)).mean(), next(data)
            )
            run.log(metrics, step=step, **{"val/loss": 10 + abs(count - 3)})
            tally["sum"] += metrics["loss"]
            seen.append(count)
        run.log(tally, draw=torch.rand(()), seen=str(seen))
    return seen


def nested(run):
    for _ in run.steps(2):
        for _ in run.steps(2):
            pass


def replaced(run):
    first = run.learner("model", small(), torch.optim.Adam)
    for _ in run.steps(1):
        pass
    run.learner("model", small(), torch.optim.Adam)
    for _ in run.steps(1):
        first.update(loss, [torch.randn(4, 3)])


def kept_twice(run):
    for _ in range(2):
        run.keep("mean", lambda: 0)
        for _ in run.steps(1):
            pass


def edited_alone(run):
    learner = run.learner("model", small(), torch.optim.Adam)
    for _ in range(2):
        for _ in run.steps(1):
            learner.update(loss, [torch.randn(4, 3)])
        if run.is_main:
            nn.init.zeros_(learner.model[0].weight)


def one_file_for_all(run):
    learner = run.learner("model", small(), torch.optim.Adam)
    for fold in range(2):
        best = run.output_dir / run.config.file.replace("N", str(fold))
        for step in run.steps(5):
            run.log(learner.update(loss, [torch.randn(4, 3)]))
            if step == 4:
                torch.save(learner.model.state_dict(), best)
        learner.model.load_state_dict(torch.load(best))


def single_steps(run):
    learner = run.learner("model", small(), torch.optim.Adam)
    for _ in range(int(os.environ.get("LOOPS", 3))):
        for _ in run.steps(1):
            learner.update(loss, [torch.randn(4, 3)])
