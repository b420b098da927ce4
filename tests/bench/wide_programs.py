"""The programs that `wide.py` times. Each grows with `run.config.scale`."""

import collections
import random

import torch
from torch import nn


def loss(model, batch):
    return model(batch).square().mean()


def train(run, model, steps, data=None, each_step=lambda step: None):
    learner = run.learner("model", model, torch.optim.Adam)
    data = data or run.loader(torch.randn(256, 8), 8, 4)
    for step in run.steps(steps):
        run.log(learner.update(loss, next(data)))
        each_step(step)


def long_run(run):
    train(run, nn.Linear(8, 1), run.config.steps)
    run.log(score=run.config.scale)


def large_model(run):
    layers = (nn.Linear(1000, 1000) for _ in range(3 * run.config.scale))
    train(run, nn.Sequential(nn.Linear(8, 1000), *layers), run.config.steps)


def replay_buffer(run):
    buffer = collections.deque()

    def explore(step):
        buffer.extend((random.random(), step, [0.5, random.random()]) for _ in range(1000 * run.config.scale))

    train(run, nn.Linear(8, 1), run.config.steps, each_step=explore)


def folds(run):
    for _ in range(5 * run.config.scale):
        train(run, nn.Linear(8, 1), 5)


def batch_sampler(run):
    points = torch.randn(100_000 * run.config.scale, 8)
    sampler = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(points), 32, drop_last=False)
    train(run, nn.Linear(8, 1), 50, run.loader(points, batches=sampler, micro_batches=2))


class Points(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(count, 8))

    def forward(self, batch):
        return batch @ self.centres.T


def growing(run):
    learner = run.learner("model", model := Points(20_000 * run.config.scale), torch.optim.Adam)
    data = run.loader(torch.randn(256, 8), 8, 4)
    for step in run.steps(50):
        run.log(learner.update(loss, next(data)))
        if step % 5 == 0:
            learner.optimizer.state.pop(model.centres)
            model.centres = nn.Parameter(torch.cat([model.centres, model.centres[::20]]).detach())
            learner.optimizer.param_groups[0]["params"] = [model.centres]


def lightning_module(run):
    import lightning

    import toolkit.lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(8, 1)

        def training_step(self, batch):
            return loss(self.net, batch)

        def validation_step(self, batch):
            self.log("val_loss", loss(self.net, batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    first, second = (torch.utils.data.DataLoader(torch.randn(3200 * run.config.scale, 8), 32) for _ in range(2))
    toolkit.lightning.fit(run, Module(), train_dataloaders=first, val_dataloaders=second, max_epochs=1)


def transformers_trainer(run):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    import toolkit.transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(32, (160 * run.config.scale, 16))]
    args = TrainingArguments(str(run.output_dir), num_train_epochs=1, eval_strategy="epoch")
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
    toolkit.transformers.fit(run, Trainer(model, args, train_dataset=rows, eval_dataset=rows))
