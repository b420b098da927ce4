"""The experiment's configs compose, and nonsense in them is refused by name."""

import pytest

from toolkit import ToolkitError
from toolkit.config.compose import compose
from toolkit.config.settings import read_settings
from toolkit.experiments.mipnerf_dyn.model import DynamicMipNerf
from toolkit.experiments.mipnerf_dyn.settings import Settings
from toolkit.experiments.mipnerf_dyn.training import make_optimizer
from toolkit.experiments.nerf.schedule import make_schedule


def settings(*overrides):
    return read_settings(Settings, compose("mipnerf_dyn", overrides).config)


def test_the_paper_size_is_the_published_one():
    paper = settings("size=paper")
    assert (paper.steps, paper.batch_size, paper.background) == (1_000_000, 4096, "white")
    assert (paper.model.intervals, paper.model.octaves) == (128, 16)
    assert (paper.model.field.depth, paper.model.field.width, paper.model.field.view_dependent) == (8, 256, True)


def test_the_warp_can_be_switched_off():
    assert DynamicMipNerf(settings().model).warp is not None
    assert DynamicMipNerf(settings("model.warp=false").model).warp is None


def test_both_networks_end_at_their_final_rates():
    chosen = settings("optimizer.final_lr=1e-4", "optimizer.warp_lr_factor=0.5", "optimizer.warmup_steps=0")
    optimizer = make_optimizer(DynamicMipNerf(chosen.model), chosen.optimizer)
    schedule = make_schedule(optimizer, chosen.optimizer, steps=3)
    for _ in range(3):
        optimizer.step()
        schedule.step()
    assert schedule.get_last_lr() == pytest.approx([1e-4, 5e-5])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.intervals=0", "'model.intervals' is 0, but must be a whole number from 1 up"),
        ("model.field.width=1.5", "'model.field.width' is 1.5"),
        ("model.octaves=64", "from 1 to 24"),
        ("model.warp=1", "must be true or false"),
        ("optimizer.lr=-1", "must be a number above 0"),
        ("optimizer.lr=nan", "'optimizer.lr' is NaN"),
        ("evaluation.split=validation", "one of train, val, test"),
        ("background=black", "one of random, white"),
        ("data.root=true", "'data.root' is true"),
        ("+model.field.widht=8", "'model.field.widht' is not a known key. Did you mean 'width'"),
        ("steps=null", "'steps' is null"),
        ("~model.octaves", "has no 'model.octaves'"),
    ],
)
def test_nonsense_is_refused(override, words):
    with pytest.raises(ToolkitError, match=words):
        settings(override)
