"""A program's own tracker gets no step twice."""

import os
import sys

import pytest

from harness import toolkit

LOGGING = """\
import wandb


def start(**options):
    tracker = wandb.init(project="own", settings=wandb.Settings(console="off", x_disable_stats=True), **options)
    print("tracker is", "off" if tracker.disabled else "on")
    return tracker
"""
EXPERIMENT = """\
import os
import signal

import torch


def main(run):
    if run.config.wandb_too:
        from own_log import start

        start(mode="offline").finish()
    learner = run.learner("model", torch.nn.Linear(1, 1), lambda params: torch.optim.SGD(params, 0.1))
    data = run.loader(torch.ones(2, 1), 2, 2)
    print("set-up", run.repeating)
    for step in run.steps(4):
        run.log(learner.update(lambda model, x: model(x).mean(), next(data)))
        print("step", step, run.repeating)
        if step == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
"""
SCRIPT = """\
import os

from own_log import start

with start(mode="offline") as tracker:
    tracker.log({"loss": 1})
print("repeating is", os.environ.get("TOOLKIT_REPEATING"))
open("result.txt", "w").write("1")
"""


@pytest.fixture
def call(tmp_path):
    for name, text in {"own_log.py": LOGGING, "own.py": EXPERIMENT, "script.py": SCRIPT}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "own.yaml").write_text("entry: own.main\ndevice: cpu\nnproc: 1\ntensorboard: false\nwandb_too: false\n")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{name}_DIR": os.fspath(tmp_path / ".wandb") for name in ("CACHE", "CONFIG", "DATA")}
    return lambda *words, code=0, **env: toolkit(*words, cwd=tmp_path, env=offline | env, code=code).stdout


def test_repeating_is_true_after_a_stop_and_in_a_replay(call):
    def flags(said):
        return [line for line in said.splitlines() if line.endswith(("True", "False"))]

    stopped = flags(call("train", "own.yaml", "run_dir=run", STOP_AT="2", code=75))
    assert stopped == ["set-up False", "step 1 False", "step 2 False", "step 3 True", "step 4 True"]
    assert flags(call("resume", "run")) == ["set-up False", "step 3 False", "step 4 False"]
    assert flags(call("reproduce", "run")) == ["set-up True", *(f"step {step} True" for step in range(1, 5))]


@pytest.mark.long
def test_an_experiments_wandb_is_off_in_a_replay(call):
    assert "tracker is on" in call("train", "own.yaml", "run_dir=run", "wandb_too=true")
    assert "tracker is off" in call("reproduce", "run")


def test_a_scripts_wandb_is_off_in_a_replay(call):
    assert "tracker is on\nrepeating is None" in call("run", "--run-dir", "run", "--", sys.executable, "script.py")
    assert "tracker is off\nrepeating is 1" in call("verify", "run")
