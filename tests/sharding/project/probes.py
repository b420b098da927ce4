"""Experiments that look at the sharded backend from inside, or that it must stop."""

import contextlib
import copy
import gc
import json
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from toolkit import ToolkitError
from toolkit.parallel.fsdp import sharder

LAYERS, WIDTH = 16, 1024


def adam(parameters):
    return torch.optim.Adam(parameters)


def whole_matrices():
    """How many tensors hold as much as a whole weight of the probed model, in any precision."""
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter) and not each.is_meta)
    storages = (each.untyped_storage() for each in tensors if each.shape == (WIDTH, WIDTH))
    return len({each.data_ptr() for each in storages if each.nbytes() >= WIDTH * WIDTH})


def residency(run):
    """The most whole weights, gradients and half-precision copies that a rank holds, at several moments."""
    seen = {}

    def build():
        began = time.time()
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        (run.output_dir / f"built-{began}").write_text(json.dumps([began, time.time()]))
        return model

    def note(moment):
        seen[moment] = max(seen.get(moment, 0), whole_matrices())

    def loss(model, x):
        x.requires_grad_().register_hook(lambda _: note("backward"))
        for number, layer in enumerate(model):
            x = checkpoint(layer, x, use_reentrant=False) if number % 2 else layer(x)
        note("forward")
        return x.float().square().mean()

    learner = run.learner("model", build, adam)
    note("set-up")
    for _ in run.steps(1):
        learner.update(loss, [torch.ones(2, WIDTH), torch.ones(2, WIDTH)])
    run.map(lambda x: (learner.model(x), note("map"))[0], [torch.ones(2, WIDTH)])
    if run.is_main:
        with torch.no_grad():
            learner.model(torch.ones(2, WIDTH))
        note("afterwards")
        print("Held:", json.dumps(seen))


class Normalised(torch.optim.SGD):
    """Each step depends on the norm of all gradients."""

    def step(self):
        gradients = [each.grad for group in self.param_groups for each in group["params"] if each.grad is not None]
        torch._foreach_div_(gradients, torch.nn.utils.get_total_norm(gradients))
        super().step()


class Noisy(torch.optim.SGD):
    def step(self):
        for each in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            each.grad += torch.randn_like(each)
        super().step()


def small():
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))


def refusals(run):
    attempts = {
        "normalised": (small, Normalised),
        "noisy": (small, Noisy),
        "closure": (small, torch.optim.LBFGS),
        "compiled": (lambda: torch.compile(small()), adam),
        "nothing": (lambda: None, adam),
    }
    messages = {}
    for name, (build, optimizer) in attempts.items():
        try:
            run.learner(name, build() if name in ("compiled", "nothing") else build, optimizer)
        except ToolkitError as error:
            messages[name] = str(error)
    return messages


def train_small(run, loss=lambda model, x: model(x).sum(), after=lambda model: None):
    learner = run.learner("model", small, adam)
    for _ in run.steps(2):
        learner.update(loss, [torch.ones(2, 3), torch.ones(2, 3)])
        after(learner.model)


def hooked(run):
    """Others' hooks keep a weight itself for the backward pass, over more blocks than a rank holds."""
    sharder.LEAST_SPARE = 0
    model = nn.Sequential(*(nn.Sequential(nn.Conv1d(3, 3, 1), nn.LayerNorm(5)) for _ in range(8)))
    model[1:].requires_grad_(False)
    plain, x = copy.deepcopy(model), torch.randn(2, 3, 5)
    plain(x).sin().sum().backward()
    learner = run.learner("model", model, lambda parameters: torch.optim.SGD(parameters, 0))

    def recomputed(model, x):
        return checkpoint(model, x, use_reentrant=False).sin().sum()

    def offloaded(model, x):
        with torch.autograd.graph.save_on_cpu():
            return model(x).sin().sum()

    for step in run.steps(2):
        learner.update([recomputed, offloaded][step - 1], [x, x])
        run.log(is_right=torch.equal(model[0][0].weight.grad, plain[0][0].weight.grad))


def edit_in_forward(run):
    def loss(model, x):
        model[1].weight.data.clamp_(min=0)
        return model(x).sum()

    train_small(run, loss)


def late_edit_in_forward(run):
    learner = run.learner("model", small, adam)

    def loss(model, x):
        if step == 2:
            model[1].bias.data = model[1].bias.data * 0
        return model(x).sum()

    for step in run.steps(3):  # noqa: B007
        learner.update(loss, [torch.ones(2, 3), torch.ones(2, 3)])


def edit_in_map(run):
    train_small(run, after=lambda model: run.map(lambda _: model[1].weight.zero_().sum(), range(2)))


def edit_on_one_rank(run):
    train_small(run, after=lambda model: run.is_main and model[1].weight.data.zero_())


def edit_on_one_rank_before_an_update(run):
    learner = run.learner("model", small, adam)
    for _ in run.steps(2):
        if run.is_main:
            learner.model[1].weight.data.zero_()
        learner.update(lambda model, x: model(x).sum(), [torch.ones(2, 3), torch.ones(2, 3)])


def edits_out_of_step(run):
    """Rank 0 has every block at hand, so it is through with its edits before the other has handed in its first."""
    learner = run.learner("model", small, adam)
    layers, kept = list(learner.model), []

    def edit():
        for layer in (*reversed(layers), *layers):
            layer.weight.data.mul_(0.9)

    for step in run.steps(3):
        kept[:] = learner.model.state_dict().values() if run.is_main and step < 3 else []
        with contextlib.suppress(ZeroDivisionError):
            run.map(lambda divisor: 1 / divisor, [step - 2] * 2)
        edit()
        run.log(learner.update(lambda model, x: model(x).sum(), [torch.ones(2, 3), torch.ones(2, 3)]))
        edit()
        kept.clear()


def edit_ahead_of_a_failing_map(run):
    """Rank 0 has left the map and hands in its edit, while the other still asks for weights there."""
    learner = run.learner("model", small, adam)

    def fail(passes):
        for _ in range(passes):
            learner.model(torch.ones(3))
        raise ValueError

    sharder.LEAST_SPARE = 0
    for _ in run.steps(1):
        with contextlib.suppress(ValueError):
            run.map(fail, [0, 9])
        learner.model[1].weight.data.mul_(0.9)


def catch_on_one_rank(run):
    learner = run.learner("model", small, adam)
    for _ in run.steps(1):
        with contextlib.suppress(ZeroDivisionError):
            learner.update(
                lambda model, x: model(x).sum() * (1 / float(x.sum())), [torch.ones(2, 3), torch.zeros(2, 3)]
            )


def fail_on_one_rank(run):
    train_small(run, after=lambda model: run.rank and 1 / 0)


def barrier_while_rank_zero_reads(run):
    def read_alone(model):
        if run.is_main:
            model(torch.ones(2, 3))
        torch.distributed.barrier()

    train_small(run, after=read_alone)
