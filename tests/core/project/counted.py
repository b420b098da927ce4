"""Count what is slow on a GPU, in one step that no check watches: kernels, reads by the host, and collectives."""

import copy
from collections import Counter
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from toolkit.parallel import transports

READS = {"item", "tolist", "numpy", "equal", "__float__", "__int__", "__index__", "__bool__", "__array__", "__format__"}


class Counts(Counter):
    """Every tensor counts as being on the device, but for the loader's and what is computed from them alone."""

    def __init__(self):
        super().__init__()
        self.events, self.host = [], {}

    def note(self, event):
        self[event] += 1
        self.events.append(event)

    def is_on_host(self, tensors):
        return all(each.untyped_storage().data_ptr() in self.host for each in tensors)

    def put_on_host(self, tensors):
        self.host |= {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}


def tensors_of(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class Kernels(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d":
            self.counts.note(func.__name__.partition(".")[0].strip("_"))
        elif func.namespace == "aten" and not func.is_view and "empty" not in func.__name__:
            self.counts["kernels"] += 1
            if (inputs := tensors_of(args)) and self.counts.is_on_host(inputs):
                self.counts.put_on_host(tensors_of(result))
        return result


class Reads(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        # The generator's state is the only flat tensor of 5,056 bytes, and it lives on the host.
        if func.__name__ in READS and not self.counts.is_on_host(args[:1]) and args[0].shape != (5056,):
            self.counts.note("reads")
        return func(*args, **(kwargs or {}))


@contextmanager
def counting(counts, world):
    def gather(purpose, value, usual=world.gather):
        counts.note("gathers")
        return usual(purpose, value)

    world.gather = gather
    with Reads(counts), Kernels(counts):
        yield
    del world.gather


def convolutions(layers):
    blocks = ((nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), nn.ReLU()) for _ in range(layers))
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(32, 3))


def loss_fn(model, batch):
    scores = model(batch[0])
    loss = nn.functional.cross_entropy(scores, batch[1])
    return {"loss": loss, "right": (scores.argmax(1) == batch[1]).sum(), "spread": scores.std()}


def make_optimizer(parameters):
    return torch.optim.AdamW(parameters, fused=True)


def by_hand(model, batches):
    optimizer, counts = make_optimizer(model.parameters()), Counts()
    loss_fn(model, batches[0])["loss"].backward()
    optimizer.step()  # the first one makes the optimizer's state
    optimizer.zero_grad()
    with Kernels(counts):
        for batch in batches:
            (loss_fn(model, batch)["loss"] / len(batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
        optimizer.step()
    return counts["kernels"]


def main(run):
    config, world = run.config, run._context.world
    if config.get("network"):
        transports.SharedMemory = lambda world, hub, *rest: transports.Network(world, *rest)
    model = convolutions(config.layers)
    learner = run.learner("model", model, make_optimizer, clip=0.01)
    run.track(average=nn.Linear(2, 2))
    samples = torch.utils.data.TensorDataset(torch.randn(64, 2, 4, 4), torch.randint(3, (64,)))
    data, counts = run.loader(samples, 16, 2), Counts()
    weight = (lambda batch: (batch[1] + 1).sum()) if config.get("weighted") else None
    hand_written = by_hand(copy.deepcopy(model), [samples[start : start + 2] for start in range(0, 16, 2)])
    # The first 24 updates are watched, and so is the last step's.
    run._context.calls["model"] = 24
    with ExitStack() as stack:
        for step in run.steps(6):
            stack.close()
            batch = next(data)
            if step == 5:
                counts.put_on_host(tensors_of(batch.own))
                stack.enter_context(counting(counts, world))
            run.log(metrics := learner.update(loss_fn, batch, weight))
    assert {type(each) for name, each in metrics.items() if name != "overflows"} == {float}
    return {"counts": dict(counts), "events": counts.events, "by_hand": hand_written}
