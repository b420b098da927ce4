"""The benchmark is fair to its peers, on any number of ranks and on a GPU."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import simulated

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def as_its_scripts_import(monkeypatch):
    monkeypatch.syspath_prepend(HERE)


@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 4), (4, 4), (3, 6), (8, 8)])
def test_every_rank_has_as_many_micro_batches(ranks, micro_batches):
    work = import_module("workloads").build(SimpleNamespace(workload="augmented", ranks=ranks, scale=1, size="cpu"))
    assert work.batch_size == micro_batches * work.micro_batch_size


@simulated.in_a_fork()
def test_a_resumed_ddp_draws_what_it_would_have_drawn_on_its_gpu():
    contenders, device = import_module("contenders"), torch.device("sim", 0)
    states = contenders.generator_states(device)
    expected = torch.rand(4).tolist(), torch.rand(4, device=device).tolist()
    contenders.set_generator_states(device, states)
    assert (torch.rand(4).tolist(), torch.rand(4, device=device).tolist()) == expected


@pytest.mark.long
def test_it_times_more_than_four_ranks():
    options = "--parts steps --models mlp --peers ddp --ranks 5 --rounds 2 --size cpu"
    done = subprocess.run([sys.executable, HERE / "bench.py", *options.split()], capture_output=True, text=True)
    assert "| `mlp` | 5 |" in done.stdout, done.stderr
