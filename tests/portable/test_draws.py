"""Portable random numbers have the distributions of torch's own."""

import numpy as np
import pytest
import torch
from torch import distributions, nn

from toolkit.arithmetic.portable.table import natively

COUNT = 20_000
DRAWS = {
    "uniform": lambda: torch.empty(COUNT).uniform_(-1, 3),
    "uniform in float64": lambda: torch.rand(COUNT, dtype=torch.float64),
    "normal": lambda: torch.normal(torch.ones(COUNT + 1), 2.0),
    "truncated normal": lambda: nn.init.trunc_normal_(torch.empty(COUNT), 0, 1, -0.5, 2),
    "exponential": lambda: torch.empty(COUNT).exponential_(2),
    "log normal": lambda: torch.empty(COUNT).log_normal_(),
    "cauchy": lambda: torch.empty(COUNT).cauchy_(1, 2),
    "geometric": lambda: torch.empty(COUNT).geometric_(0.2),
    "bernoulli": lambda: torch.bernoulli(torch.full([COUNT], 0.3)),
    "dropout": lambda: nn.functional.dropout(torch.ones(COUNT), 0.25).round(decimals=4),
    "randint": lambda: torch.randint(-3, 8, [COUNT]),
    "randperm": lambda: torch.randperm(COUNT).diff(),
    "multinomial": lambda: torch.multinomial(torch.tensor([1.0, 0, 5, 2]), COUNT, True),
    "multinomial without replacement": lambda: torch.tensor([1.0, 0, 5, 2]).expand(COUNT, 4).multinomial(2)[:, 1],
    "gamma": lambda: distributions.Gamma(3.0, 1.0).sample([COUNT]),
    "beta": lambda: distributions.Beta(0.4, 2.0).sample([COUNT]),
}


@pytest.fixture(scope="module")
def draws(portable):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        theirs = {name: draw() for name, draw in DRAWS.items()}
        with portable():
            yield {name: (draw(), theirs[name]) for name, draw in DRAWS.items()}


@pytest.mark.parametrize("name", DRAWS)
def test_the_distribution_is_torchs(draws, name):
    assert draws[name][0].dtype == draws[name][1].dtype
    ours, theirs = (np.sort(each.numpy()) for each in draws[name])
    points = np.concatenate([ours, theirs])
    apart = np.abs(np.searchsorted(ours, points, "right") - np.searchsorted(theirs, points, "right")).max() / COUNT
    assert apart < 0.02  # Kolmogorov and Smirnov's distance, which chance exceeds once in a thousand times


def test_neighbours_and_later_draws_are_unrelated(draws):
    first, second = torch.randn(COUNT).numpy(), torch.randn(COUNT).numpy()
    pairs = [(first, second), (first[1:], first[:-1]), np.split(first, 2), np.split(first**2, 2)]
    assert max(abs(np.corrcoef(*pair)[0, 1]) for pair in pairs) < 0.04


def test_a_generator_repeats_its_draws_and_leaves_the_default_one_alone(draws):
    before = torch.get_rng_state()
    first, second = (torch.rand(5, generator=torch.Generator().manual_seed(3)) for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(before, torch.get_rng_state())
    assert not torch.equal(first, natively(torch.rand)(5, generator=torch.Generator().manual_seed(3)))


def test_a_far_tail_of_a_truncated_normal_is_drawn_too(draws):
    drawn = nn.init.trunc_normal_(torch.empty(200), 0, 1, 3, 4)
    assert 3 <= drawn.min() < drawn.median() < 3.3 < drawn.max() <= 4
