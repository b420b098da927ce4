"""A small GAN, with two learners and an EMA, fed by two kinds of stream and by weighted sampling."""

import random

import torch
from torch import nn
from torch.nn.functional import softplus


class Shuffled(torch.utils.data.IterableDataset):
    """Restored only by reading it again."""

    def __init__(self, shift):
        self.shift = shift

    def __iter__(self):
        for index in random.sample(range(50), 50):
            yield torch.tensor([index / 50 + self.shift, 1.0]) + 0.01 * torch.randn(2)


class Counting:
    """Endless, and restored by its state."""

    served = 0

    def __iter__(self):
        while True:
            self.served += 1
            yield [self.served] * (1 + self.served % 3)

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


def padded(samples):
    return nn.utils.rnn.pad_sequence([torch.tensor(each) for each in samples], batch_first=True)


def main(run):
    generator = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(2, 16)), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 1)
    )
    draws = run.learner("generator", generator, lambda params: torch.optim.Adam(params, 1e-2))
    judges = run.learner("critic", critic, lambda params: torch.optim.RMSprop(params, 1e-2))
    average = torch.optim.swa_utils.AveragedModel(
        generator, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    )
    run.track(average=average)
    real = run.loader(Shuffled(run.rank if run.config.split_by_rank else 0), 12, 3)
    ragged = run.loader(Counting(), 6, 2, collate=padded)
    weighted = run.loader(torch.arange(4), 12, 3, weights=[0, 1, 3, 0])

    def fake(batch):
        return generator(torch.randn(len(batch), 3, device=run.device))

    def critic_loss(critic, batch):
        return softplus(-critic(batch)).mean() + softplus(critic(fake(batch).detach())).mean()

    for _ in run.steps(run.config.steps):
        run.log(judges.update(critic_loss, next(real)), prefix="critic/")
        run.log(
            draws.update(lambda _, batch: softplus(-critic(fake(batch))).mean(), next(weighted)), prefix="generator/"
        )
        average.update_parameters(generator)
        run.log(ragged=sum(run.map(lambda batch: int(batch.sum()), next(ragged))), epoch=real.epoch)
