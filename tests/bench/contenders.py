"""One training loop for each tool, set up as well as its docs allow: `python contenders.py TASK_AS_JSON`.

The peers log nothing and keep torch's default switches. Ours runs with all its defaults. At the GPU's sizes
all of them compute in bf16.
"""

import contextlib
import hashlib
import itertools
import json
import os
import random
import resource
import sys
import time
from multiprocessing.connection import Client
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import toolkit
from toolkit.core.tensors import map_tensors
from toolkit.parallel import transports

from starting import OURS
from workloads import Block, Bottleneck, build, collated, make_optimizer


class Turns:
    """Waits for the benchmark's word before each block of steps, and reports how long the block took."""

    def __init__(self, task):
        self.link, self.left, self.began = task.address and Client(task.address), 0, None
        self.clock = time.process_time if task.clock == "cpu" else time.perf_counter

    def before_step(self):
        if self.link and not self.left:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            memory = torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            self.link.send((self.began and self.clock() - self.began, memory))
            self.left = self.link.recv()
            self.began = self.clock()
        self.left -= 1


class WithLoss(torch.nn.Module):
    def __init__(self, work):
        super().__init__()
        self.model, self.loss = work.model, work.loss

    def forward(self, batch):
        loss = self.loss(self.model, batch)
        return loss["loss"] if isinstance(loss, dict) else loss


def with_toolkit(run):
    task = SimpleNamespace(**json.loads(os.environ["BENCH_TASK"]))
    work, turns = build(task), Turns(task)
    if task.tool == "over_gloo":
        transports.SharedMemory = lambda world, hub, *rest: transports.Network(world, *rest)
    learner = run.learner("model", work.model, make_optimizer)
    data = run.loader(work.dataset, work.batch_size, work.micro_batch_size, collate=collated)
    for _ in run.steps(run.config.steps):
        turns.before_step()
        run.log(learner.update(work.loss, next(data)))
    if run.is_main:
        write_digest(task, work.model)


def in_one_piece(task, work, turns, device):
    """What a user with one device writes: no wrapper, and no micro-batches."""
    net = WithLoss(work).to(device)
    optimizer = make_optimizer(net.parameters())
    loader = DataLoader(work.dataset, work.batch_size, shuffle=True, drop_last=True, **loader_options(task, device))
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), task.steps):
        turns.before_step()
        loss_of(net, batch, task, device).backward()
        optimizer.step()
        optimizer.zero_grad()


def at_the_floor(task, work, turns, device):
    """Only the passes and the optimizer, on batches that are loaded already. No tool can do with less."""
    net, size = WithLoss(work).to(device), work.micro_batch_size
    accumulation = work.batch_size // size // task.ranks
    samples = (torch.randint(len(work.dataset), (size,)).tolist() for _ in range(16 * accumulation))
    batches = itertools.cycle(
        [map_tensors(lambda tensor: tensor.to(device), work.dataset.__getitems__(each)) for each in samples]
    )
    take_steps(net, batches, accumulation, task, turns, device)


def take_steps(net, batches, accumulation, task, turns, device):
    optimizer = make_optimizer(net.parameters())
    for _ in range(task.steps):
        turns.before_step()
        for batch in itertools.islice(batches, accumulation):
            (loss_of(net, batch, task, device) / accumulation).backward()
        optimizer.step()
        optimizer.zero_grad()


def loss_of(net, batch, task, device):
    if device.type == "cuda":
        batch = map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)
    with torch.autocast(device.type, torch.bfloat16) if task.size == "gpu" else contextlib.nullcontext():
        return net(batch)


def with_ddp(task, work, turns, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    net = torch.nn.parallel.DistributedDataParallel(WithLoss(work).to(device), gradient_as_bucket_view=True)
    optimizer, accumulation = make_optimizer(net.parameters()), work.batch_size // work.micro_batch_size // ranks
    torch.manual_seed(1 + rank), random.seed(1 + rank)
    first, saved = 0, Path(task.folder, f"rank{rank}.pt")
    if saved.exists():
        first, weights, moments, states, python_state = torch.load(saved)
        net.load_state_dict(weights), optimizer.load_state_dict(moments)
        set_generator_states(device, states), random.setstate(python_state)
    sampler = DistributedSampler(work.dataset)
    epochs = (
        sampler.set_epoch(epoch) or BatchSampler(sampler, work.micro_batch_size, True) for epoch in itertools.count()
    )
    order = itertools.islice(itertools.chain.from_iterable(epochs), first * accumulation, None)
    batches = iter(DataLoader(work.dataset, batch_sampler=order, **loader_options(task, device)))
    for _ in range(first, task.steps):
        turns.before_step()
        for index in range(accumulation):
            with net.no_sync() if index < accumulation - 1 else contextlib.nullcontext():
                (loss_of(net, next(batches), task, device) / accumulation).backward()
        optimizer.step()
        optimizer.zero_grad()
    states = generator_states(device)
    torch.save((task.steps, net.state_dict(), optimizer.state_dict(), states, random.getstate()), saved)


def generator_states(device):
    """The host's, and a GPU's, from which its dropout draws."""
    return torch.get_rng_state(), None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(
        device
    )


def set_generator_states(device, states):
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)


def with_fsdp2(task, work, turns, device):
    """Like ours, it never holds a whole gradient, and exchanges in fp32."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    net, mesh = WithLoss(work).to(device), init_device_mesh(device.type, (task.ranks,))
    for module in (*(each for each in net.modules() if isinstance(each, Block | Bottleneck)), net):
        fully_shard(module, mesh=mesh)
    accumulation = work.batch_size // work.micro_batch_size // task.ranks
    order = BatchSampler(DistributedSampler(work.dataset), work.micro_batch_size, True)
    loader = DataLoader(work.dataset, batch_sampler=order, **loader_options(task, device))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    take_steps(net, batches, accumulation, task, turns, device)


def with_accelerate(task, work, turns, device):
    from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
    from accelerate.utils import set_seed

    accumulation = work.batch_size // work.micro_batch_size // task.ranks
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="bf16" if task.size == "gpu" else "no",
        gradient_accumulation_steps=accumulation,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0, non_blocking=True),
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
    )
    assert accelerator.num_processes == task.ranks
    set_seed(1, device_specific=True)
    net = WithLoss(work)
    loader = DataLoader(work.dataset, work.micro_batch_size, shuffle=True, **loader_options(task, device))
    net, optimizer, loader = accelerator.prepare(net, make_optimizer(net.parameters()), loader)
    done, saved = 0, Path(task.folder, "done")
    if saved.exists():
        done = int(saved.read_text())
        accelerator.load_state(task.folder)
    while done < task.steps * accumulation:
        epoch, skipped = divmod(done, len(loader))
        rest = accelerator.skip_first_batches(loader, skipped) if skipped else loader
        rest.set_epoch(epoch)
        for batch in itertools.islice(rest, task.steps * accumulation - done):
            if done % accumulation == 0:
                turns.before_step()
            with accelerator.accumulate(net):
                accelerator.backward(net(batch))
                optimizer.step()
                optimizer.zero_grad()
            done += 1
    accelerator.save_state(task.folder)
    saved.write_text(str(done))


def with_lightning(task, work, turns, device):
    import lightning

    accumulation = work.batch_size // work.micro_batch_size // task.ranks

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = WithLoss(work)

        def training_step(self, batch, index):
            if index % accumulation == 0:
                turns.before_step()
            return self.net(batch)

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    lightning.seed_everything(1, workers=True)
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=task.ranks,
        strategy=lightning.pytorch.strategies.DDPStrategy(gradient_as_bucket_view=True) if task.ranks > 1 else "auto",
        accumulate_grad_batches=accumulation,
        precision="bf16-mixed" if task.size == "gpu" else "32-true",
        max_steps=task.steps,
        barebones=True,
    )
    saved = Path(task.folder, "last.ckpt")
    loader = DataLoader(work.dataset, work.micro_batch_size, shuffle=True, **loader_options(task, device))
    trainer.fit(Module(), loader, ckpt_path=saved if saved.exists() else None)
    trainer.save_checkpoint(saved)


def loader_options(task, device):
    # A generator of its own, so that starting an epoch draws nothing from the model's.
    return {
        "collate_fn": collated,
        "num_workers": task.workers,
        "pin_memory": device.type == "cuda",
        "generator": torch.Generator().manual_seed(0),
    }


def write_digest(task, model):
    weights = b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())
    Path(f"{task.folder}.digest").write_text(hashlib.sha256(weights).hexdigest())


def main():
    task = SimpleNamespace(**json.loads(sys.argv[1]))
    if task.tool in OURS:
        os.environ["BENCH_TASK"] = sys.argv[1]
        config = {"nproc": task.ranks, "workers": task.workers, "steps": task.steps, "run_dir": task.folder}
        config |= {"backend": "fsdp" if task.tool == "our_fsdp" else "exact"}
        if task.tool in ("saving", "stored"):
            config |= {"checkpoint": {"minutes": task.save_seconds / 60}}
            config |= {"run_dir": task.url} if task.tool == "stored" else {}
            os.chdir(task.scratch)  # where the working copy goes
        if task.tool in ("portable", "native"):
            config |= {"arithmetic": task.tool}
        elif task.size == "gpu":
            config |= {"precision": "bf16"}
        toolkit.launch(with_toolkit, config)
        return
    rank, on_gpu = int(os.environ["RANK"]), torch.cuda.is_available()
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    if task.ranks > 1 or task.tool == "ddp":
        dist.init_process_group("nccl" if on_gpu else "gloo", f"file://{task.store}", rank=rank, world_size=task.ranks)
    Path(task.folder).mkdir(exist_ok=True)
    torch.manual_seed(0)
    work = build(task)
    loops = {
        "one_piece": in_one_piece,
        "floor": at_the_floor,
        "ddp": with_ddp,
        "fsdp2": with_fsdp2,
        "accelerate": with_accelerate,
        "lightning": with_lightning,
    }
    loops[task.tool](task, work, Turns(task), device)
    if rank == 0:
        write_digest(task, work.model)
    if dist.is_initialized():
        dist.barrier()
        os._exit(0)  # gloo's threads may abort an interpreter that ends in order


if __name__ == "__main__":
    main()
