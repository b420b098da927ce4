"""A learner for each thing that sharding could get wrong. Every backend must end on the same bits."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.utils.checkpoint import checkpoint

from toolkit.parallel.fsdp import sharder

WIDTH = 37


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, 53), nn.Linear(53, WIDTH), nn.LayerNorm(WIDTH)
        self.never_used = nn.Parameter(torch.ones(5))
        self.gate = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.gate * self.down(functional.dropout(self.up(self.norm(x)).tanh(), 0.2, self.training))


class Stack(nn.Module):
    def __init__(self, call=lambda layer, x: layer(x)):
        super().__init__()
        self.call = call
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.head.weight = self.embedding.weight
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.layers[1].up.requires_grad_(False)
        self.register_buffer("table", torch.arange(WIDTH).cos(), persistent=False)

    def features(self, tokens):
        x = self.embedding(tokens) + self.table
        for layer in self.layers:
            x = self.call(layer, x)
        return x

    def forward(self, tokens):
        return self.head(self.features(tokens))


class Signs(torch.optim.Optimizer):
    """It needs whole tensors, assigns to `.data`, and keeps a number and a vector as its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self):
        for each in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            state = self.state[each]
            state["count"] = state.get("count", 0) + 1
            state["rows"] = state.get("rows", 0) + each.grad.square().sum(-1, keepdim=True)
            each.data = each.data - 0.01 * each.grad / (state["rows"].sqrt() + 1e-3) / state["count"]


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01)


def muon_and_adam(parameters):
    matrices, rest = ([each for each in parameters if (each.dim() == 2) == side] for side in (True, False))
    return [torch.optim.Muon(matrices, 0.02), adam(rest)]


def predict(model, tokens):
    return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def twice(model, tokens):
    return predict(model, tokens) + predict(model, tokens.flip(1))


def penalised(model, tokens):
    return predict(model, tokens) + 1e-3 * sum(each.square().sum() for each in model.parameters())


def with_gradient_penalty(model, tokens):
    x = model.embedding(tokens)
    (slope,) = torch.autograd.grad(model.layers[3](model.layers[2](x)).sum(), x, create_graph=True)
    return slope.square().mean()


def convolutional():
    blocks = [nn.Sequential(nn.Conv2d(7, 7, 3, padding=1), nn.BatchNorm2d(7), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(*blocks).to(memory_format=torch.channels_last)


def transformer():
    layer = nn.TransformerEncoderLayer(36, 4, 41, 0.1, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 36), nn.TransformerEncoder(layer, 4), nn.Linear(36, 50))


def on_pictures(model, tokens):
    return model(functional.one_hot(tokens % 7, 7).permute(0, 2, 1).unflatten(2, (3, 3)) * 1.0).square().mean()


def contrast(model, joined):
    logits = joined["a"] @ joined["b"].T * model.layers[0].gate.exp()
    return functional.cross_entropy(logits, torch.arange(len(logits)))


def encode(model, tokens):
    return {"a": model.features(tokens[:, :4]).mean(1), "b": model.features(tokens[:, 4:]).mean(1)}


def stack(call):
    return lambda: Stack(call)


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


def weigh(tokens):
    return tokens[0, 0] % 3


# How to build the model, the optimizer, the loss, and the other arguments of run.learner and of update.
CASES = {
    "tied": (Stack, adam, predict, {"clip": 0.1, "schedule": lambda o: StepLR(o, 1, 0.9)}, {"weight": weigh}),
    "branching": (stack(lambda layer, x: layer(x) if torch.rand(()) < 0.5 else x), adam, predict, {"clip": 0.1}, {}),
    "recomputed": (stack(lambda layer, x: checkpoint(layer, x, use_reentrant=False)), adam, twice, {}, {}),
    "reentrant": (stack(reentrant), lambda p: torch.optim.Adagrad(p, 0.01), predict, {}, {}),
    "reentrant_twice": (stack(reentrant), lambda p: torch.optim.NAdam(p, 0.01), twice, {}, {}),
    "penalised": (Stack, lambda p: torch.optim.SGD(p, 0.1, 0.9), penalised, {}, {}),
    "second_derivative": (Stack, adam, with_gradient_penalty, {}, {}),
    "convolutional": (convolutional, adam, on_pictures, {"clip": 0.01}, {}),
    "transformer": (transformer, Signs, predict, {}, {}),
    "muon": (Stack, muon_and_adam, twice, {"schedule": lambda o: [StepLR(o[0], 2), CosineAnnealingLR(o[1], 9)]}, {}),
    "contrastive": (Stack, adam, encode, {"clip": 1.0}, {"combine": contrast}),
}


def generate(model, prompt):
    """Ranks get prompts that take different numbers of passes."""
    tokens = prompt[None, :2]
    for _ in range(int(prompt[0]) % 4):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
    return tokens.sum().item()


def own_backward_pass(model):
    """Outside any update, as for a saliency map. A convolution saves its weight itself, and no view of it."""
    model.eval().zero_grad()
    cleared = sum(each.grad is None for each in model.parameters())
    pictures = torch.ones(2, 7, 3, 3, requires_grad=True)
    model(pictures).square().sum().backward()
    model.train()
    slopes = [sum(each.grad.sum() for each in model.parameters()) for _ in range(2)]
    return {"cleared": cleared, "saliency": pictures.grad.sum(), "slopes": slopes[0], "read_again": slopes[1]}


def main(run):
    sharder.LEAST_SPARE = 0  # or blocks as small as these would never be freed
    data = torch.randint(50, (70, 9))
    cases = {name: CASES[name] for name in run.config.cases or CASES}
    learners = {name: run.learner(name, *case[:2], **case[3]) for name, case in cases.items()}
    edited = run.learner("edited", Stack(), adam)
    average = copy.deepcopy(edited.model).requires_grad_(False)
    kept_view = edited.model.state_dict()["layers.3.up.weight"]
    run.track(average=average)
    loader = run.loader(data, 10, 2)

    def distil(model, tokens):
        return sum((model(tokens) - each.model(tokens)).square().mean() for each in list(learners.values())[:1])

    for _ in run.steps(run.config.steps):
        batch = next(loader)
        for name, (_, _, loss, _, options) in cases.items():
            run.log(learners[name].update(loss, batch, **options), prefix=f"{name}/")
        run.log(edited.update(distil, batch), slope=edited.model.layers[2].up.weight.grad.norm(), view=kept_view.sum())
        if "convolutional" in learners:
            run.log(own_backward_pass(learners["convolutional"].model))
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), edited.model.parameters(), strict=True):
                fast.data.clamp_(-0.15, 0.15)
                slow.lerp_(fast, 0.5)
    edited.model.eval()
    run.log(generated=sum(run.map(lambda prompt: generate(edited.model, prompt), data[:5])))
    if "transformer" in learners:
        fused = learners["transformer"].model.eval()
        run.log(fused=sum(run.map(lambda tokens: fused(tokens[None]).double().sum().item(), data[:4])))
    if run.is_main:
        edited.model.load_state_dict(average.state_dict())
        with torch.inference_mode():
            run.log(alone=predict(edited.model, data))
