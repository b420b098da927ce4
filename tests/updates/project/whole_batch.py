"""Compare `combine=` and a list of optimizers with plain torch, from inside a run."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

from toolkit import ToolkitError


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.temperature = nn.Linear(6, 5), nn.Linear(6, 5), nn.Parameter(torch.tensor(0.3))


def encode(model, x):
    """The dropout's mask is returned too, so that plain torch can be given the same."""
    mask = functional.dropout(torch.ones(len(x), 5), 0.3)
    return {"pair": (model.left(x).tanh() * mask, model.right(x)), "mask": mask, "inputs": x, "signs": x[:, 0] > 0}


def contrast(model, joined):
    left, right = joined["pair"]
    logits = left @ right.T * model.temperature.exp()
    return functional.cross_entropy(logits, torch.arange(len(logits)))


def optimizers(model):
    return [torch.optim.Muon([model.left.weight], 0.02), torch.optim.AdamW([model.left.bias], 0.01)]


def schedules(both):
    return [StepLR(both[0], 1, 0.5), CosineAnnealingLR(both[1], 5)]


def squared(model, x):
    return model.left(x).square().mean()


def gap(ours, theirs):
    return max((a - b).abs().max().item() for a, b in zip(ours, theirs, strict=True))


def refusal(learner, *arguments, **options):
    try:
        learner.update(*arguments, **options)
    except ToolkitError as error:
        return str(error)


def main(run):
    clip, two = Towers(), Towers()
    plain_two, x = copy.deepcopy(two), torch.randn(11, 6)
    contrastive = run.learner("clip", clip, lambda parameters: torch.optim.SGD(parameters, 0.1))
    paired = run.learner("two", two, lambda _: optimizers(two), schedule=schedules)
    plain_optimizers = optimizers(plain_two)
    plain_schedules = schedules(plain_optimizers)

    def with_masks(model, joined):
        masks = {f"mask{place}": each for place, each in enumerate(joined["mask"].flatten())}
        return {"loss": contrast(model, joined), **masks}

    for _ in run.steps(3):
        plain = copy.deepcopy(clip)
        metrics = contrastive.update(encode, list(x.split(3)), combine=with_masks)
        mask = torch.tensor([metrics[f"mask{place}"] for place in range(55)]).view(11, 5)
        loss = contrast(plain, {"pair": (plain.left(x).tanh() * mask, plain.right(x))})
        expected = torch.autograd.grad(loss, list(plain.parameters()))
        run.log(gradient=gap([each.grad for each in clip.parameters()], expected), loss=metrics["loss"] - loss)
        run.log(dropped=(mask == 0).sum())

        paired.update(squared, [x])
        plain_two.zero_grad()
        squared(plain_two, x).backward()
        for each in (*plain_optimizers, *plain_schedules):
            each.step()
        run.log(weights=gap(two.parameters(), plain_two.parameters()))


def mistakes(run):
    learner, batch = run.learner("clip", Towers(), torch.optim.SGD), [torch.ones(2, 6), torch.ones(3, 6)]
    return [
        refusal(learner, squared, batch, combine=contrast),
        refusal(learner, lambda model, x: x @ x.T, batch, combine=contrast),
        refusal(learner, encode, batch, len, combine=contrast),
        refusal(learner, encode, batch, combine=lambda model, joined: joined["inputs"].sum()),
    ]
