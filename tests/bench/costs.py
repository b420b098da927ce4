"""What a run costs beside its steps: starting, pausing for a checkpoint, the quick commands, and growing."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from starting import HERE, player, train

BARE_SCRIPT = """\
import os, time, torch
torch.distributed.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(net.parameters())
net(torch.randn(32, 32)).sum().backward()
optimizer.step()
os.write(1, f"stepped {time.time()} ".encode())
"""


def median_ratio(rounds, ours, theirs):
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    return [statistics.median(each) for each in (*zip(*pairs, strict=True), [a / b for a, b in pairs])]


def launch(scratch):
    Path(scratch, "bare.py").write_text(BARE_SCRIPT)
    Path(scratch, "first.yaml").write_text("entry: costs.first_step\nnproc: 2\ndevice: cpu\n")

    def until_first_step(*command):
        began = time.time()
        said = subprocess.run(command, cwd=HERE, capture_output=True, text=True, check=True).stdout
        return float(said.split("stepped ")[1].split()[0]) - began

    def ours():
        return until_first_step(
            sys.executable, "-m", "toolkit", "train", f"{scratch}/first.yaml", f"run_dir={scratch}/first{time.time()}"
        )

    def theirs():
        return until_first_step(
            sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", f"{scratch}/bare.py"
        )

    return "Launch to first step on 2 ranks, against torchrun", *median_ratio(3, ours, theirs)


def first_step(run):
    import torch

    learner = run.learner("model", torch.nn.Linear(32, 1), torch.optim.AdamW)
    data = run.loader(torch.randn(64, 32), 64, 32)
    for _ in run.steps(1):
        learner.update(lambda model, batch: model(batch).sum(), next(data))
        print("stepped", time.time(), flush=True)


def pauses(run):
    """Each even step ends in a checkpoint. The next waits for its writing, and then saves as a script would."""
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000) for _ in range(25)))
    learner = run.learner("model", model, lambda parameters: torch.optim.Adam(parameters, fused=True))
    ours, theirs, ended = [], [], None
    for step in run.steps(5):
        if step == 1:
            learner.update(lambda model, batch: model(batch).sum(), [torch.randn(1, 2000)])
        elif step % 2:
            ours.append(time.perf_counter() - ended)
            while not (run.dir / "checkpoints" / f"step-{step - 1:08d}").exists() or any(
                run.dir.glob("checkpoints/.partial*")
            ):
                time.sleep(0.1)
            began = time.perf_counter()
            torch.save((model.state_dict(), learner.optimizer.state_dict()), run.dir / "plain.pt")
            theirs.append(time.perf_counter() - began)
            (run.dir / "plain.pt").unlink()
        ended = time.perf_counter()
    return ours, theirs


def checkpoint_pause(scratch):
    import toolkit

    config = {"nproc": 1, "console": "file", "checkpoint": {"every": 2, "keep": 1}}
    pairs = []
    for _ in range(5):
        pairs.append(toolkit.launch(pauses, config | {"run_dir": f"{scratch}/pauses"}))
        shutil.rmtree(f"{scratch}/pauses")
    names = "Pause for the first checkpoint of 100M parameters with Adam, against torch.save", "The same for the next"
    for number, name in enumerate(names):
        ours, theirs = ([each[side][number] for each in pairs] for side in range(2))
        yield name, *median_ratio(len(pairs), ours.pop, theirs.pop)


def quick_commands(scratch):
    def timed(*arguments):
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=scratch, capture_output=True, check=True)
        return time.perf_counter() - began

    Path(scratch, "runs").mkdir(exist_ok=True)
    train("toolkit", "mlp", 1, scratch, Path(scratch, "runs", "one"), steps=100)
    for command in (["--help"], ["ls"], ["show", "latest"]):
        ratios = median_ratio(
            3, lambda words=command: timed("-m", "toolkit", *words), lambda: timed("-c", "import torch")
        )
        yield f"toolkit {' '.join(command)}, against import torch", *ratios


def growth(scratch):
    for what, workload, steps in (("samples", "mlp", 100), ("parameters", "wide_mlp", 3)):
        with (
            player("toolkit", workload, 1, scratch, scale=10) as large,
            player("toolkit", workload, 1, scratch) as small,
        ):
            timers = (lambda each=each, steps=steps: each.seconds_a_step(steps) for each in (large, small))
            yield f"A step with ten times the {what}", *median_ratio(7, *timers)
    with (
        player("toolkit", "mlp", 1, scratch, folder=f"{scratch}/late") as late,
        player("toolkit", "mlp", 1, scratch, folder=f"{scratch}/early") as early,
    ):
        late.seconds_a_step(19_900), early.seconds_a_step(1_900)
        yield (
            "A step near 20,000, against one near 2,000",
            *median_ratio(7, lambda: late.seconds_a_step(50), lambda: early.seconds_a_step(50)),
        )
        yield "Peak MB by then", late.memory / 1e6, early.memory / 1e6, late.memory / early.memory

    def resume(name):
        began = time.perf_counter()
        with player("toolkit", "mlp", 1, scratch, folder=f"{scratch}/{name}"):
            return time.perf_counter() - began

    yield "Resuming step 20,000, against step 2,000", *median_ratio(3, lambda: resume("late"), lambda: resume("early"))


def measure(scratch):
    os.chdir(HERE)
    yield launch(scratch)
    yield from checkpoint_pause(scratch)
    yield from quick_commands(scratch)
    yield from growth(scratch)
