"""Programs whose record could hold a wrong value."""

import torch
from common import begin, misfit, preemption, regressor, train
from torch import nn
from tqdm import tqdm


def plain(run):
    return train(run)


def scheduled(run):
    train(run, schedule=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))


def settings_in_state(run):
    learner, data = begin(run)
    run.track(state=(state := {"fixed": run.config.lr, "count": 0, "config": run.config}))
    decaying = run.config.lr
    for step in run.steps(run.config.steps):
        state["count"] += 1
        run.log(learner.update(misfit, next(data)), fixed=state["fixed"], count=state["count"], decaying=decaying)
        decaying /= 2
        preemption(step)


def evaluation_mode(run):
    learner, data = begin(run, regressor(nn.Dropout()))
    learner.model.train(run.mode == "train")
    for _ in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
    run.log(training=int(learner.model.training))


def break_under(run):
    learner, data = begin(run)
    held = tqdm(run.steps(run.config.steps)) if run.config.wrapper == "bar" else iter(run.steps(run.config.steps))
    for step in held:
        run.log(learner.update(misfit, next(data)))
        if step == 5:
            break
    nn.init.zeros_(learner.model[0].weight)


def overflowing_statistics(run):
    def loss(model, x):
        return misfit(model[1:], model[0](x * (1e25 if run.step > 4 else 1)).nan_to_num())

    train(run, loss, model=regressor(nn.BatchNorm1d(2, affine=False)))
