"""Each portable operation gives what torch's own gives in float64, and has the bits that are stored for it."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from portable.stored import PLAIN_CPU

from toolkit.arithmetic.portable import probe, table
from toolkit.arithmetic.portable.install import portable_arithmetic
from toolkit.arithmetic.portable.probe import Inputs, hashes, results_of
from toolkit.arithmetic.portable.samples import CALCULATIONS
from toolkit.errors import ToolkitError

import simulated

CPU, SEEDS = torch.device("cpu"), range(1, 5)
STORED = json.loads(probe.STORED.read_text())


@pytest.fixture(scope="module")
def results(portable):
    """By the sample's name: for each seed, torch's results in float64, and ours in float32 and in float64."""

    def all_of(dtype):
        return {
            name: [results_of(sample, Inputs(CPU, dtype, seed)) for seed in SEEDS]
            for name, sample in CALCULATIONS.items()
        }

    wanted = all_of(torch.float64)
    with portable():
        return wanted, all_of(torch.float32), all_of(torch.float64)


@pytest.mark.parametrize("name", CALCULATIONS)
def test_its_values_and_gradients_are_torchs(results, name):
    for wanted, single, double in zip(*(each[name] for each in results), strict=True):
        # tan and the quotients magnify their inputs' rounding. Some samples make float32 numbers of their own.
        for found, tolerance in ((single, 1e-4 if name == "tan" else 2e-5), (double, 2e-7)):
            assert [each.shape for each in found] == [each.shape for each in wanted] != []
            for ours, theirs in zip(found, wanted, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item() + 1e-9)


def test_the_hashes_are_the_stored_ones_and_cover_every_kernel(portable, monkeypatch):
    calls = Counter()

    def counting(function):
        def counted(*args, **kwargs):
            calls[getattr(function, "func", function)] += 1
            return function(*args, **kwargs)

        return counted

    functions = {name: getattr(each.function, "func", each.function) for name, each in table.KERNELS.items()}
    for name, each in table.KERNELS.items():
        monkeypatch.setitem(table.KERNELS, name, each._replace(function=counting(each.function)))
    with portable():
        assert hashes(CPU) == STORED
    assert [name for name, function in functions.items() if not calls[function]] == ["div"]  # not for CPUs


def test_a_kernel_with_other_bits_is_named_before_anything_trains(portable, monkeypatch):
    monkeypatch.setitem(table.KERNELS, "silu", table.Kernel(lambda x: x / (1 + (-x).exp()), table.Takes.FLOATS))
    with portable(), pytest.raises(ToolkitError, match=r"does not hold with torch .*: silu gave other bits"):
        probe.require_stored_hashes(CPU)


@pytest.mark.long
def test_they_hold_without_vector_kernels(monkeypatch):
    for name, value in PLAIN_CPU.items():
        monkeypatch.setenv(name, value)
    done = subprocess.run([sys.executable, "-m", probe.__name__], capture_output=True, check=True)
    assert json.loads(done.stdout) == STORED


@simulated.in_a_fork(cards=1)
def test_they_hold_on_a_simulated_gpu():
    torch.use_deterministic_algorithms(True)
    with portable_arithmetic(device := torch.device("sim:0")):
        assert hashes(device) == STORED


def test_torch_is_itself_again_afterwards(portable):
    values = torch.linspace(0, 3, 1001)
    before = values.sum(), values.sin(), torch.randn(9, generator=torch.Generator().manual_seed(0))
    with portable():
        assert not torch.equal(torch.randn(9, generator=torch.Generator().manual_seed(0)), before[2])
    after = values.sum(), values.sin(), torch.randn(9, generator=torch.Generator().manual_seed(0))
    assert all(map(torch.equal, before, after))
