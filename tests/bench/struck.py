"""The loops that `recovery.py` strikes: `python struck.py TASK_AS_JSON`. Each rank reports the end of each step."""

import json
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch

from workloads import build, collated, make_optimizer


def reporter(task):
    link = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    link.connect(task.address)
    return lambda rank, step: link.send(b"%d %d %d" % (rank, os.getpid(), step))


def with_toolkit(run):
    task = SimpleNamespace(**json.loads(os.environ["BENCH_TASK"]))
    work, report = build(task), reporter(task)
    learner = run.learner("model", work.model, make_optimizer)
    data = run.loader(work.dataset, work.batch_size, work.micro_batch_size, collate=collated)
    for step in run.steps(task.steps):
        run.log(learner.update(work.loss, next(data)))
        report(run.rank, step)


def with_lightning(task):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    torch.manual_seed(0)
    work, report = build(task), reporter(task)
    accumulation = work.batch_size // work.micro_batch_size // task.ranks

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = work.model

        def training_step(self, batch, index):
            return work.loss(self.model, batch)

        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % accumulation == 0:
                report(self.global_rank, self.global_step)

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    period = timedelta(seconds=task.save_seconds)
    trainer = lightning.Trainer(
        devices=task.ranks,
        strategy="ddp",
        accumulate_grad_batches=accumulation,
        precision="bf16-mixed" if task.size == "gpu" else "32-true",
        max_steps=task.steps,
        callbacks=ModelCheckpoint(task.folder, "saved", train_time_interval=period, enable_version_counter=False),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    saved = Path(task.folder, "saved.ckpt")
    loader = torch.utils.data.DataLoader(work.dataset, work.micro_batch_size, shuffle=True, collate_fn=collated)
    trainer.fit(Module(), loader, ckpt_path=saved if saved.exists() else None)


def main():
    task = SimpleNamespace(**json.loads(sys.argv[1]))
    if task.tool == "lightning":
        return with_lightning(task)
    import toolkit

    os.environ["BENCH_TASK"] = sys.argv[1]
    saves = {"every": None, "minutes": task.save_seconds and task.save_seconds / 60}
    config = {"nproc": task.ranks, "run_dir": task.folder, "max_restarts": task.restarts, "checkpoint": saves}
    return toolkit.launch(with_toolkit, config | ({"precision": "bf16"} if task.size == "gpu" else {}))


if __name__ == "__main__":
    main()
