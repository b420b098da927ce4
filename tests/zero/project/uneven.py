"""Ranks use the weights unequally: in run.map, in another learner's loss, in the loop and after it."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 37


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, 53), nn.Linear(53, WIDTH), nn.LayerNorm(WIDTH)
        self.never_used, self.gate = nn.Parameter(torch.ones(5)), nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.gate * self.down(functional.dropout(self.up(self.norm(x)).tanh(), 0.2, self.training))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.temperature = nn.Embedding(50, WIDTH), nn.Parameter(torch.tensor(0.1))
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.layers[1].up.requires_grad_(False)
        self.register_buffer("table", torch.arange(WIDTH).cos(), persistent=False)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.table
        for layer in (*self.layers[:3], self.layers[0]):
            x = layer(x)
        x = checkpoint(self.layers[3], x, use_reentrant=False)
        return functional.linear(x, self.embedding.weight) / WIDTH


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, 0.9)


def predict(model, tokens):
    return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def encode(model, tokens):
    return model(tokens[:, :4]).mean(1), model(tokens[:, 4:]).mean(1)


def contrast(model, joined):
    logits = joined[0] @ joined[1].T * model.temperature.exp()
    return functional.cross_entropy(logits, torch.arange(len(logits)))


def generate(model, prompt):
    """Prompts take different numbers of passes."""
    logits = torch.zeros(1, 1, 50)
    for _ in range(int(prompt[0]) % 3):
        logits = logits + model(prompt[None]).mean(1, keepdim=True)
    return logits


def catch(run):
    learner = run.learner("model", nn.Linear(2, 2), sgd)
    for _ in run.steps(1):
        with contextlib.suppress(ZeroDivisionError):
            learner.update(lambda model, x: model(x).sum() * (1 / 0), [torch.ones(1, 2)])
        learner.model.weight.data.zero_()


def main(run):
    data, is_new = torch.randint(50, (70, 9)), run.config.new_features
    teacher = run.learner("teacher", Stack if is_new else Stack(), lambda p: torch.optim.AdamW(p, 0.01), clip=0.1)
    student = run.learner("student", Stack(), sgd)
    paired = run.learner("paired", Stack, sgd) if is_new else None
    loader = run.loader(data, 8, 2)

    def distil(model, tokens):
        return (model(tokens) - generate(teacher.model, tokens[0])).square().mean()

    for _ in run.steps(run.config.steps):
        batch = next(loader)
        run.log(teacher.update(predict, batch), prefix="teacher/")
        run.log(student.update(distil, batch), prefix="student/")
        if paired:
            run.log(paired.update(encode, batch, combine=contrast), temperature=paired.model.temperature.item())
        with torch.no_grad(), run.whole_weights():
            student.model.layers[2].up.weight.clamp_(-0.1, 0.1)
        run.log(mapped=sum(run.map(lambda prompt: generate(student.model, prompt).sum().item(), data[:4])))
    if run.is_main:
        run.log(alone=predict(student.model.eval(), data), widest=student.model.layers[2].up.weight.abs().max())
    dist.barrier()
