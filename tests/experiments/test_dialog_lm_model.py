"""The model, its loss, its schedule, its baseline and its configs."""

import math
from itertools import pairwise

import pytest
import torch

from toolkit import ToolkitError
from toolkit.config.compose import compose
from toolkit.config.settings import read_settings
from toolkit.experiments.dialog_lm.bigram import Bigram
from toolkit.experiments.dialog_lm.model import DialogueModel, ModelShape
from toolkit.experiments.dialog_lm.settings import Settings
from toolkit.experiments.dialog_lm.tokenizer import END_OF_TURN, START
from toolkit.experiments.dialog_lm.training import make_optimizer, make_schedule, token_loss
from toolkit.experiments.dialog_lm.windows import collate, count_tokens


@pytest.fixture
def model():
    torch.manual_seed(0)
    return DialogueModel(12, ModelShape(depth=2, width=8, heads=2, context=16, turns=3, dropout=0)).double()


def logits(model, tokens):
    inputs = torch.tensor([tokens])
    return model(inputs, torch.ones_like(inputs, dtype=torch.bool))


def settings(*overrides):
    return read_settings(Settings, compose("dialog_lm", overrides).config)


def test_a_ragged_batch_costs_what_its_tokens_cost_one_prefix_at_a_time(model):
    windows = [[5, END_OF_TURN], [3, 4, END_OF_TURN, 7, 8, 9, END_OF_TURN], [6]]
    costs = [
        -logits(model, [START, *window[:place]])[-1].log_softmax(0)[token].item()
        for window in windows
        for place, token in enumerate(window)
    ]
    batch = collate(windows)
    assert count_tokens(batch) == len(costs)
    assert token_loss(model, batch).item() == pytest.approx(sum(costs) / len(costs), rel=1e-6)


def test_a_turns_embedding_acts_from_the_mark_before_it(model):
    tokens = [START, 4, END_OF_TURN, 5, END_OF_TURN, END_OF_TURN, END_OF_TURN]
    before = logits(model, tokens)
    with torch.no_grad():
        model.turns.weight[1] += torch.randn(8)
    assert (logits(model, tokens) != before).any(1).tolist() == [False, False] + [True] * 5


def test_the_rate_warms_up_and_then_decays(model):
    chosen = settings("optimizer={lr:1.0,final_lr:0.2,warmup_steps:2}").optimizer
    optimizer = make_optimizer(list(model.parameters()), chosen)
    schedule, rates = make_schedule(optimizer, chosen, steps=6), []
    for _ in range(7):
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0.5, 1, 1, 0.6 + 0.4 * math.sqrt(0.5), 0.6, 0.6 - 0.4 * math.sqrt(0.5), 0.2])


def test_the_bigram_is_a_distribution_that_follows_its_counts():
    bigram = Bigram(pairwise([0, 1, 2, 1, 2, 1, 3]), vocabulary=5)
    for first in range(5):
        assert sum(bigram.probability(first, second) for second in range(5)) == pytest.approx(1)
    assert bigram.probability(1, 2) == pytest.approx((2 - 0.75 + 0.75 * 2 * 2 / 9) / 3)


def test_both_sizes_compose():
    assert (settings().steps, settings("steps=5").steps) == (None, 5)
    assert settings("size=gpu").model.width > settings().model.width


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.heads=3", "multiple of twice model.heads"),
        ("tokenizer.vocabulary=100", "from 258 up"),
        ("data.held_out=10", "'data.held_out' is 10, but must be a number from 0 to 1"),
        ("epochs=0", "'epochs' is 0"),
    ],
)
def test_nonsense_is_refused(override, words):
    with pytest.raises(ToolkitError, match=words):
        settings(override)
