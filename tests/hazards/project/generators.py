"""Programs that make generators without a seed, or give a seed of their own."""

import copy
import json
import multiprocessing
import os
import random
import secrets
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from parts import adam, misfit, network, points, preemption, train

import toolkit


def private_draws():
    generator = torch.Generator()
    generator.seed()
    return [
        np.random.default_rng().random(),
        np.random.RandomState().rand(),
        np.random.Generator(np.random.Philox()).random(),
        np.random.default_rng(np.random.SeedSequence().spawn(1)[0]).random(),
        random.Random().random(),
        torch.rand((), generator=generator, dtype=torch.float64).item(),
    ]


def noise():
    random.seed()
    np.random.seed()
    torch.seed()
    return sum(private_draws()) + random.random() + np.random.rand() + torch.rand(()).item()


AT_IMPORT = noise()


class Jittered:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([index / 24, noise() / 9], dtype=torch.float32)


class Reshuffled:
    def __iter__(self):
        yield from points(20)[np.random.default_rng().permutation(20)]


def everywhere(run):
    run.log(at_import=AT_IMPORT, set_up=noise())
    learner = run.learner("model", network(), adam)
    indexed, stream = run.loader(Jittered(), 8, 2), run.loader(Reshuffled(), 8, 2)
    for step in run.steps(run.config.steps):
        if run.is_main:
            np.random.default_rng().random()
        run.log(learner.update(lambda model, x: misfit(model, x) * noise(), next(indexed)))
        with ThreadPoolExecutor(1) as thread:
            run.log(in_a_thread=thread.submit(private_draws).result()[0])
        run.log(in_step=noise(), streamed=run.map(lambda x: x[0, 0].item(), next(stream))[-1])
        run.log(mapped=run.map(lambda _: noise(), range(3))[-1])
        preemption(step)
    run.log(after=noise())


def note(run, **found):
    (run.output_dir / "found.json").write_text(json.dumps(found))


def draw_into(results):
    results.put([*private_draws(), random.random()])


def entropy(run):
    forks = multiprocessing.get_context("fork")
    results, draws = forks.SimpleQueue(), [*private_draws(), *private_draws()]
    for _ in range(2):
        forks.Process(target=draw_into, args=[results]).start()
        draws += results.get()
    with tempfile.TemporaryDirectory() as folder:
        note(run, repeating=draws, fresh=[Path(folder).name, uuid.uuid4().hex, secrets.token_hex()])


def libraries(run):
    import datasets
    import gymnasium
    from wandb.sdk.lib.runid import generate_fast_id

    world = gymnasium.make("Pendulum-v1")
    table = datasets.Dataset.from_dict({"n": range(50)})
    order = [row["n"] for row in table.to_iterable_dataset(5).shuffle()]
    repeating = [str(world.reset()[0]), str(world.action_space.sample()), str(order), str(table.shuffle()["n"][:])]
    note(run, repeating=repeating, fresh=[datasets.fingerprint.generate_random_fingerprint(), generate_fast_id()])


def idle_generators(run):
    if run.config.way and run.is_main:
        copy.deepcopy([np.random.RandomState(1), np.random.default_rng(1), random.Random(1)])
    shift = np.random.RandomState(2).rand() + np.random.default_rng().random() + random.Random().random()
    if run.config.way and run.is_main:
        private_draws()
    train(run, loss=lambda model, x: misfit(model, x + shift + torch.rand(()) + random.random() + np.random.rand()))


def out_of_turn(run):
    def shift(step):
        if run.is_main and step == run.config.way:
            np.random.default_rng()
        return np.random.default_rng().random()

    learner, shifts = run.learner("model", network(), adam), [shift(0)]
    for step in run.steps(run.config.steps):
        learner.update(misfit, [points(2), points(2)])
        shifts.append(shift(step))


def seeded(run):
    """It logs the data's order and the noise, neither of which depends on the weights."""
    own, way = run.config.own, run.config.way
    indexed, stream = run.loader(points(), 8, 2), run.loader(Reshuffled(), 8, 2)
    next(indexed), next(stream)
    model = network()
    match way:
        case "torch":
            torch.manual_seed(own)
        case "numpy":
            np.random.seed(own)
        case "python":
            random.seed(own)
        case "helper":
            toolkit.seed_everything(own)
        case "transformers":
            from transformers import set_seed

            set_seed(own)
        case "by the process":
            torch.manual_seed(os.getpid())
        case "by rank":
            torch.manual_seed(own + run.rank)
        case "by rank, in two lines":
            mine = own + run.rank
            torch.manual_seed(mine)
        case "within a library":
            exec("import numpy; numpy.random.seed(3)", {"__name__": "a_library"})
        case "for a cache":
            with run.main_first():
                torch.manual_seed(own)
    learner = run.learner("model", model, adam)
    if way == "late":
        torch.manual_seed(own)
    for step in run.steps(run.config.steps):
        run.log(learner.update(lambda model, x: {"loss": misfit(model, x), "noise": torch.rand(())}, next(indexed)))
        for name, data in (("order", indexed), ("streamed", stream)):
            run.log({name: str(run.map(lambda x: x[:, 0].tolist(), next(data)))})
        preemption(step)
