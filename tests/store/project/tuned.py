"""A head on 16 MB of frozen weights. It is best early on, writes files, and goes on from its best after the loop."""

import os
import signal

import torch
from torch import nn


def loss(model, batch):
    return (model(batch) - 1).square().mean()


def main(run):
    frozen = nn.Linear(run.config.width, run.config.width).requires_grad_(False)
    model = nn.Sequential(frozen, nn.Dropout(0.1), nn.Linear(run.config.width, 1))
    learner = run.learner("model", model, torch.optim.Adam)
    with run.main_first():
        if run.is_main:
            (run.output_dir / "note.txt").write_text("from the set-up")
    run.log(note=len((run.output_dir / "note.txt").read_text()))
    for step in run.steps(run.config.steps):
        if os.environ.get("STOP_AT") == str(step):
            os.kill(os.getpid(), signal.SIGTERM)
        run.log(learner.update(loss, [torch.randn(2, run.config.width) for _ in range(4)]))
        if step % 2 == 0:
            run.log({"val/loss": abs(step - 2)})
        if step == 3:
            run.log(picture=torch.zeros(3, 8, 8))
            (run.output_dir / f"seen-by-{run.rank}.txt").write_text("step 3")
        if step == 1:
            (run.output_dir / f"passing-{run.rank}.txt").write_text("step 1")
            (run.output_dir / "everyones.txt").write_text(f"rank {run.rank}")
        if step == 4:
            (run.output_dir / f"passing-{run.rank}.txt").unlink()
        if step == run.config.steps and run.is_main:
            (run.output_dir / "last.txt").write_text("from the loop")
    best = run.load_best()
    bias = run.map(lambda batch: float(model.eval()(batch).sum()), list(torch.ones(4, 1, run.config.width)))
    last = run.dir / "output" / "last.txt"
    return {"best": best, "outputs": bias, "last": last.read_text() if last.exists() else None}
