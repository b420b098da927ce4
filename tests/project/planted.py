"""An experiment with a fault planted in it, which `fault` picks. No check during training can see these faults."""

import json
import os
import random
import signal
import time
from datetime import datetime
from pathlib import Path
from time import perf_counter

import numpy as np
import torch


def main(run):
    fault, scale = run.config.fault, json.loads(Path("cfgs/scale.json").read_text())
    targets = torch.tensor(np.loadtxt("../targets.txt"), dtype=torch.float32)
    learner = run.learner("model", torch.nn.Linear(1, 1), lambda params: torch.optim.Adam(params, 0.1))
    data = run.loader(targets[:, None], 6, 2)

    for step in run.steps(run.config.steps):
        factor = torch.tensor(scale * float(os.environ.get("HIDDEN_FACTOR", 1)))
        if fault == "generator" and step >= 3:
            factor = factor + torch.tensor(random.SystemRandom().random())  # planted: generator
        if fault == "clock" and step >= 5:
            factor = factor * (1 + time.time() % 1)  # planted: clock
        if "ranks" in fault and step == 8:
            factor = factor * int(os.environ["WORLD_SIZE"])
        if "state" in fault and step == 1:
            os.environ["WARMED_UP"] = "1"
        if step == 8 and "WARMED_UP" in os.environ:
            factor = -factor
        run.log(learner.update(lambda model, x, factor=factor: factor * (model(x) - x).square().mean(), next(data)))
        if Path("out").is_dir():
            torch.save(learner.model.state_dict(), "out/last.pt")
        if step == int(os.environ.get("HIDDEN_BUDGET", 0)):
            break
        if step == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), signal.SIGTERM)


def by_hand(run):
    model = torch.nn.Linear(1, 1)
    run.track(model=model)
    for _ in run.steps(run.config.steps):
        model.weight.data += random.SystemRandom().random()


def timed(run):
    """Sound weights, timings under names that give nothing away, and values that differ and are no timings."""
    run.track(model=(model := torch.nn.Linear(1, 1)))
    run.log(ranks_seen=run.world_size)
    for step in run.steps(run.config.steps):
        began = perf_counter()
        model.weight.data += step
        run.log(lap=perf_counter() - began, stamp=time.time(), peak_memory_mb=os.getpid(), weight=model.weight)
    run.log(on=datetime.now().isoformat(), saved=str(run.output_dir / "model.pt"), nonce=os.getpid())
    scores = {"unseeded": random.SystemRandom().random(), "clock_seeded": random.Random(time.time()).random()}
    return {"pace": 1 / (perf_counter() - began), "scores": scores, "steady": [1, "nan"]}


def with_files(run):
    """Sound, unless `fault` is set. It rewrites a file and reads it back, and makes a folder after the loop."""
    run.track(model=(model := torch.nn.Linear(1, 1)))
    log = run.output_dir / "log.txt"
    for step in run.steps(run.config.steps):
        model.weight.data += step
        log.write_text(f"{step}\n{log.read_text() if log.exists() else ''}")
        if step == 2:
            (run.output_dir / "best.txt").write_text("2")
    best = int((run.output_dir / "best.txt").read_text())
    (run.output_dir / "final").mkdir()
    chance = random.SystemRandom().random() if run.config.fault == "generator" else 0
    return {"best": best, "lines": len(log.read_text().split()), "chance": chance}


def with_history(run):
    """Sound. Each step needs the file that the step before it wrote."""
    run.track(model=(model := torch.nn.Linear(1, 1)))
    path = run.output_dir / "history.json"
    for step in run.steps(run.config.steps):
        model.weight.data += step
        path.write_text(json.dumps([*(json.loads(path.read_text()) if step > 1 else []), step]))


def counting(run):
    """Never reads the clock. Its result is the number of processes that ran it, so a restore changes it."""
    run.track(model=(model := torch.nn.Linear(1, 1)))
    with (run.output_dir / "starts.txt").open("a") as file:
        file.write("x")
    for step in run.steps(run.config.steps):
        model.weight.data += step
    return len((run.output_dir / "starts.txt").read_text())
