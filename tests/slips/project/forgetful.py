"""Loops whose state is in no learner, loader or tracked object."""

import array
import copy
import dataclasses
import datetime
import hashlib
import itertools
import multiprocessing
import os
import random
import time
import weakref
from collections import defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from common import begin, grade, misfit, preemption, regressor, train
from torch import nn
from torch.nn.utils import prune
from tqdm import tqdm

SEEN = 0


def running_mean(run):
    learner, data = begin(run)
    mean = 0.0
    for step in run.steps(run.config.steps):
        row = learner.update(lambda model, x, mean=mean: misfit(model, x, mean), next(data))
        mean += 0.2 * (row["loss"] - mean)
        preemption(step)
    grade(run, learner.model)


def patience(run):
    learner, data = begin(run)
    left = 10
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        if not (left := left - 1):
            break
        preemption(step)
    grade(run, learner.model)


def scheduler(run):
    learner, data = begin(run)
    decay = torch.optim.lr_scheduler.StepLR(learner.optimizer, 9, 0.1)
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        decay.step()
        preemption(step)
    grade(run, learner.model)


def generators(run):
    learner, data = begin(run)
    python, numpy, legacy, own = random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()
    for step in run.steps(run.config.steps):
        numpy = np.random.default_rng(step) if step == 2 else numpy
        offset = python.random() + numpy.normal() + legacy.normal() + torch.rand((), generator=own).item()
        run.log(learner.update(lambda model, x, offset=offset: misfit(model, x, offset), next(data)))
        preemption(step)
    grade(run, learner.model)


def average(run):
    learner, data = begin(run)
    mean = copy.deepcopy(learner.model)
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        for kept, trained in zip(mean.parameters(), learner.model.parameters(), strict=True):
            kept.data.lerp_(trained.data, 0.3)
        preemption(step)
    grade(run, mean)


def best_copy(run):
    learner, data = begin(run)
    best = None
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        best = copy.deepcopy(learner.model) if step == 3 else best
        preemption(step)
    grade(run, best)


@dataclasses.dataclass
class Memory:
    step: int
    loss: float


class Trainer:
    def __init__(self, run):
        self.run, self.recent, self.by_parity = run, deque(maxlen=7), defaultdict(list)
        self.learner, self.data = begin(run, regressor(nn.Dropout(0.0)))
        self.group = self.learner.optimizer.param_groups[0]

    def fit(self):
        global SEEN
        loss = misfit
        for step in self.run.steps(self.run.config.steps):
            if step == 3:
                self.learner.model[0].p, loss = 0.3, shifted_by(0.5)
            self.recent.append(Memory(step, self.learner.update(loss, next(self.data))["loss"]))
            self.by_parity[step % 2].append(self.recent[0])
            SEEN += 1
            self.group["lr"] = 0.1 * sum(each.loss for each in self.by_parity[step % 2]) / SEEN**2
            preemption(step)


def shifted_by(offset):
    return lambda model, x: misfit(model, x, offset)


def objects(run):
    trainer = Trainer(run)
    trainer.fit()
    grade(run, trainer.learner.model)


def summed_metric(run):
    from torchmetrics import SumMetric

    run.track(steps=(steps := SumMetric()))
    train(run, each_step=lambda _: steps.update(1.0))
    run.log(score=steps.compute())


class Buffered(torch.utils.data.IterableDataset):
    """Its state says how far it has read, and not what waits in its buffer."""

    read = 0

    def __iter__(self):
        waiting = []
        while True:
            self.read += 1
            waiting.append(torch.tensor([self.read % 7 / 7, self.read % 5 / 5]))
            if len(waiting) > 5:
                yield waiting.pop(random.randrange(6))

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def buffered_stream(run):
    train(run, samples=Buffered())


class CoarseMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            state["speed"] = state.get("speed", torch.zeros_like(each).bfloat16()).mul_(0.9).add_(each.grad)
            each.data -= 0.02 * state["speed"]


def coarse_optimizer(run):
    train(run, optimizer=CoarseMomentum)


class Iterates(torch.optim.SGD):
    """As a schedule-free optimizer, it has other weights for the evaluation."""

    def step(self):
        super().step()
        for each in self.param_groups[0]["params"]:
            self.state[each]["mean"] = self.state[each].get("mean", each.detach()).lerp(each.detach(), 0.2)

    def eval(self):
        for each, state in self.state.items():
            each.data.copy_(state["mean"])


def weights_in_the_optimizer(run):
    learner, data = begin(run, optimizer=lambda parameters: Iterates(parameters, 0.1))
    for _ in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
    learner.optimizer.eval()
    grade(run, learner.model)


def added_group(run):
    model = regressor()
    learner, data = begin(run, model, optimizer=lambda _: torch.optim.Adam(model[2].parameters(), 0.02))
    for step in run.steps(run.config.steps):
        if step == 3:
            learner.optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.05})
        run.log(learner.update(misfit, next(data)))
        preemption(step)
    grade(run, model)


def pruned(run):
    model = regressor()
    train(run, model=model, each_step=lambda step: step == 3 and prune.l1_unstructured(model[0], "weight", 0.5))


def own_iterator(run):
    offsets = itertools.cycle([0.0, 1.0, 2.0])
    learner, data = begin(run)
    for _ in run.steps(run.config.steps):
        offset = next(offsets)  # slip: own_iterator
        run.log(learner.update(shifted_by(offset), next(data)))


class Lookahead(torch.optim.SGD):
    count = 0

    def step(self):
        super().step()
        self.count += 1
        for each in self.param_groups[0]["params"] if self.count == 11 else []:
            each.data *= 0.5


def counting_optimizer(run):
    train(run, optimizer=lambda parameters: Lookahead(parameters, 0.05))


def beside_much_data(run):
    dialogues = [[{"turn": [number]} for number in range(12)] for _ in range(5000)]
    run.loader(dialogues, 8)
    average(run)


class Shards(torch.utils.data.Dataset):
    """It opens its file on first use."""

    def __init__(self):
        self.file, self.opened = None, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if not self.opened:
            self.file, self.opened = open(__file__, "rb", buffering=0), 1  # noqa: PTH123, SIM115
        self.file.seek(index)
        return torch.tensor([*self.file.read(2)]) / 100


class Remembering(torch.utils.data.Dataset):
    def __init__(self, shift):
        self.shift, self.remembered = shift, {}

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.remembered.setdefault(index, torch.full((2,), index / 20 + self.shift))


def caches(run):
    learner, data = begin(run, samples=Shards())
    held_out, history = Remembering(run.config.get("shift", 0)), [] if run.is_main else None
    loss = torch.compile(misfit, backend="eager")
    for step in run.steps(run.config.steps):
        run.log(learner.update(loss, next(data)))
        scores = run.map(lambda x: misfit(learner.model, x).item(), held_out, batch_size=10)
        if run.is_main:
            history.append(scores)
        preemption(step)
    run.log(score=sum(run.map(lambda x: misfit(learner.model, x).item(), held_out, batch_size=10)))


def appending(run):
    def note(step):
        with (run.output_dir / "steps.txt").open("a") as file:
            file.write(f"{step} ")

    train(run, each_step=note)


def writing_to_an_open_file(run):
    with (run.output_dir / "steps.txt").open("a") as file:
        train(run, each_step=lambda step: file.write(f"{step} "))


def out_of_sight(run):
    """No look at the variables finds this state, so only the comparison at the seam can."""

    def count(step):
        os.environ["COUNT"] = os.environ.get("COUNT", "") + "|"

    train(run, lambda model, x: misfit(model, x, len(os.environ["COUNT"])), count)


def harmless(run):
    learner, data = begin(run)
    began, losses, log, is_open = time.perf_counter(), [], None, False
    for step in (bar := tqdm(run.steps(run.config.steps), disable=not run.is_main)):
        if not is_open:
            log, is_open = (run.output_dir / f"{run.rank}.txt").open("a", buffering=1), True
        losses.append(learner.update(misfit, next(data))["loss"])
        pace = time.perf_counter() - began
        assert pace > 0
        began = time.perf_counter()
        run.log(pace=pace, mean=sum(losses) / len(losses))
        bar.set_postfix(loss=losses[-1])
        log.write(f"{step}\n")
        preemption(step)
    grade(run, learner.model)


def cart_pole(run):
    """The weights move only in the last step, so nothing but the environment's own state can show a loss of it."""
    import gymnasium

    learner, _ = begin(run)
    env, replay = gymnasium.make("CartPole-v1", max_episode_steps=4), deque(maxlen=9)
    state, _ = env.reset(seed=1)
    for step in run.steps(run.config.steps):
        following, _, fell, is_over, _ = env.step(env.action_space.sample())
        replay.append(Memory(step, state[:2]))
        state = env.reset()[0] if fell or is_over else following
        if step == run.config.steps:
            run.log(learner.update(misfit, [torch.tensor(np.stack([each.loss for each in replay]))]))
        preemption(step)
    grade(run, learner.model)


def late(run, change, read, **set_up):
    """`change` is called in each step, and what `read` gives enters the loss only after the seam's steps."""
    train(run, lambda model, x: misfit(model, x, float(read()) if run.step > 9 else 0), change, **set_up)


def many_records(run):
    records = [{"visits": 0} for _ in range(12_000)]
    late(run, lambda step: records[step * 900].update(visits=step), lambda: records[1800]["visits"])


class Wide(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = np.zeros((40, 2**19), "float32")

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor(self.rows[index, :2])


def large_data_set(run):
    samples = Wide()
    late(run, lambda step: samples.rows.__setitem__((step, 77), step), lambda: samples.rows[2, 77], samples=samples)


def native_values(run):
    import pandas as pd

    table, counts, masked = pd.DataFrame({"seen": [0.0] * 13}), array.array("d", [0] * 13), np.ma.ones(13)
    kept = {"share": Fraction(0), "price": Decimal(0), "when": datetime.datetime(2020, 1, 1)}

    def change(step):
        table.loc[step, "seen"], counts[step], masked[step] = step, step, np.ma.masked
        kept.update(share=kept["share"] + Fraction(1, 7), price=kept["price"] + Decimal("0.1"))
        if step == 2:
            kept["when"] = kept["when"].replace(tzinfo=datetime.timezone(datetime.timedelta(hours=3)))

    def read():
        plain = table["seen"].sum() + sum(counts) + masked.count() + kept["when"].utcoffset().seconds / 3600
        return (plain + float(kept["share"]) + float(kept["price"])) / 100

    late(run, change, read)


class Delayed(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.inner = torch.optim.lr_scheduler.StepLR(optimizer, 9, 0.1)
        super().__init__(optimizer)

    def get_lr(self):
        return self.base_lrs

    def step(self):
        super().step() if self.last_epoch < 1 else self.inner.step()


def schedule_in_a_schedule(run):
    train(run, schedule=Delayed)


def like_a_timer(run):
    """Both values lie between two readings of the machine's uptime. Only the rise since the start is a result."""
    kept = {"tokens": time.monotonic(), "first": None}

    def change(step):
        kept["first"] = kept["first"] or kept["tokens"]
        kept["tokens"] += 2**-12

    late(run, change, lambda: round((kept["tokens"] - kept["first"]) * 2**12))


def with_eval_mode(run):
    learner, data = begin(run)
    for step in run.steps(run.config.steps):
        scratch = torch.zeros(2**16)

        def loss(model, x):
            return misfit(model, x, step / 10 + scratch[0])  # noqa: B023

        run.log(learner.update(loss, next(data)))
        preemption(step)
    learner.model.eval()
    grade(run, learner.model)


def changing_loaders(run):
    learner, current = begin(run)
    other = run.loader(torch.ones(16, 2), 8, 2)
    for step in run.steps(run.config.steps):
        if step % 4 == 1:
            bar = tqdm(total=4, disable=True)
        current = other if step == 3 else current
        run.log(learner.update(misfit, next(current)))
        bar.update()
        preemption(step)
    grade(run, learner.model)


def reading_a_file(run):
    with Path(__file__).open("rb") as file:
        last = []
        late(run, lambda step: last.append(file.read(1)[0]), lambda: sum(last) / 1000)


def timing_itself(run):
    """In every type that a timing takes, and also inside the loss."""
    learner, data = begin(run)
    began, nanoseconds, table, spent = datetime.datetime.now(), 0, np.zeros(13), {"forward": 0.0, "all": []}

    def loss(model, x):
        start = time.perf_counter()
        value = misfit(model, x)
        spent["forward"] += time.perf_counter() - start
        spent["all"].append(spent["forward"])
        return {"loss": value, "lag": time.perf_counter() - start}

    for step in run.steps(run.config.steps):
        start = time.monotonic_ns()
        row = learner.update(loss, next(data))
        nanoseconds += time.monotonic_ns() - start
        table[step], took, began = nanoseconds, datetime.datetime.now() - began, datetime.datetime.now()
        run.log(loss=row["loss"], pace=took.microseconds, forward=spent["forward"], is_first=int(run.rank >= 0))
        preemption(step)
    grade(run, learner.model)


def native_object_made(run):
    kept = {}
    train(run, each_step=lambda step: kept.setdefault("sum", hashlib.sha256()).update(b"step"))


def native_object_changed(run):
    """Its state cannot be seen, and reaches the weights only in the last step."""
    checksum, seen = hashlib.sha256(), np.zeros(13, "uint8")

    def change(step):
        checksum.update(b"step")
        seen[step] = checksum.digest()[0]

    late(run, change, lambda: seen.sum() / 1000)


def appending_and_reading(run):
    with (run.output_dir / "steps.txt").open("a+") as file:
        train(run, each_step=lambda step: print(step, file=file, flush=True))


def loading_on_first_use(run):
    learner, data = begin(run)
    held_out, path, best = None, run.config.held_out, None

    def score():
        nonlocal held_out
        if held_out is None:
            held_out = torch.from_numpy(np.load(path))
        return misfit(learner.model, held_out).item()

    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)), **({"score": score()} if step % 4 == 0 else {}))
        best = copy.deepcopy(learner.model) if step % 4 == 0 else best
        preemption(step)
    run.log(score=score(), has_best=int(best is not None))


def compiled_average(run):
    learner, data = begin(run)
    mean = torch.compile(copy.deepcopy(learner.model), backend="eager")
    for step in run.steps(run.config.steps):
        run.log(learner.update(misfit, next(data)))
        for kept, trained in zip(mean.parameters(), learner.model.parameters(), strict=True):
            kept.data.lerp_(trained.data, 0.1)
        preemption(step)
    grade(run, mean)


def counted_by_enumerate(run):
    learner, data = begin(run)
    for index, step in enumerate(tqdm(run.steps(run.config.steps), disable=True), 100):
        batch = next(data)
        run.log(learner.update(shifted_by(float(index == 110)), batch))
        preemption(step)
    run.log(score=sum(run.map(lambda x: misfit(learner.model, x).item(), batch)))


def zipped_with_a_list(run):
    learner, data = begin(run)
    for step, offset in zip(run.steps(run.config.steps), [0.0] * 10 + [1.0] * 2, strict=False):
        run.log(learner.update(shifted_by(offset), next(data)))
        preemption(step)


def unusual_holders(run):
    shared, weak, noise = multiprocessing.Value("i", 0), weakref.WeakKeyDictionary(), np.random.default_rng(0)
    model = regressor()
    by_id = {id(each): 0 for each in model.parameters()}

    def change(step):
        shared.value += 1
        weak[model] = weak.get(model, 0) + 1
        by_id[id(model[0].bias)] += 1
        noise.spawn(1)

    def read():
        spawned = noise.bit_generator.seed_seq.n_children_spawned
        return (shared.value + weak[model] + by_id[id(model[0].bias)] + spawned) / 50

    late(run, change, read, model=model)


class LoadedOnDemand(torch.utils.data.Dataset):
    rows = None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = torch.linspace(-1, 1, 80).view(40, 2)
        return self.rows[index]


def relabelled_after_loading(run):
    samples = LoadedOnDemand()
    train(run, samples=samples, each_step=lambda step: step == 3 and samples.rows.mul_(2))


def timings_in_a_tensor(run):
    seconds = torch.zeros(13)
    late(run, lambda step: seconds.__setitem__(step, time.perf_counter() % 1), lambda: 0)


def native_object_beside_timings(run):
    print(time.time())
    native_object_changed(run)
