import copy

import pytest
import torch
from torch import nn

from toolkit.experiments.nerf.soap import Soap


def correlated_regression(seed):
    """Its inputs' variances span four orders, along axes that are not the features'."""
    generator = torch.Generator().manual_seed(seed)
    rotation = torch.linalg.qr(torch.randn(12, 12, generator=generator)).Q
    inputs = torch.randn(256, 12, generator=generator) * torch.logspace(0, -2, 12) @ rotation
    return inputs, inputs @ torch.randn(12, 5, generator=generator)


def fit(model, optimizer, data, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(data[0]), data[1])).backward()
        optimizer.step()
    return loss.item()


def zeros(bias=False):
    model = nn.Linear(12, 5, bias=bias)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


@pytest.mark.parametrize("seed", range(3))
def test_it_beats_adam_on_correlated_inputs(seed):
    data, ours, theirs = correlated_regression(seed), zeros(), zeros()
    by_adam = fit(theirs, torch.optim.Adam(theirs.parameters(), 0.03, (0.9, 0.99)), data, 200)
    assert fit(ours, Soap(ours.parameters(), 0.03), data, 200) < by_adam / 3


def test_a_vector_gets_adam():
    data, ours, theirs = correlated_regression(0), zeros(bias=True), zeros(bias=True)
    fit(ours, Soap([ours.bias], 0.01), data, 30)
    fit(theirs, torch.optim.Adam([theirs.bias], 0.01, (0.9, 0.99), eps=1e-10), data, 30)
    torch.testing.assert_close(ours.bias, theirs.bias)


def test_a_matrix_without_any_gradient_stays_as_it_is():
    model = zeros()
    fit(model, Soap(model.parameters(), 0.01), (torch.zeros(4, 12), torch.ones(4, 5)), 25)
    assert torch.equal(model.weight, torch.zeros(5, 12))


def test_its_state_dict_is_all_of_its_state():
    data, model = correlated_regression(0), zeros(bias=True)
    fit(model, optimizer := Soap(model.parameters(), 0.01), data, 15)
    twin = copy.deepcopy(model)
    (restored := Soap(twin.parameters(), 0.01)).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert fit(twin, restored, data, 15) == fit(model, optimizer, data, 15)
    assert torch.equal(twin.weight, model.weight)
