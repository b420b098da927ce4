"""The experiment's configs compose, reach the loss, and refuse nonsense by name."""

import pytest
import torch

from toolkit import ToolkitError
from toolkit.config.compose import compose
from toolkit.config.settings import read_settings
from toolkit.experiments.mipnerf_pose import figure, studio
from toolkit.experiments.mipnerf_pose.model import PosedMipNerf
from toolkit.experiments.mipnerf_pose.settings import Settings
from toolkit.experiments.mipnerf_pose.subject import SPLITS, Subject
from toolkit.experiments.mipnerf_pose.training import ViewSamples, make_optimizer, view_loss

from harness import long


def settings(*overrides):
    return read_settings(Settings, compose("mipnerf_pose", overrides).config)


def test_the_paper_size_is_the_published_one():
    paper = settings("size=paper")
    model, snarf = paper.model, paper.snarf
    assert (paper.steps, paper.rays_per_view, paper.background) == (300_000, 1024, "per_view")
    assert (paper.pos_enc, model.intervals, model.octaves) == ("snarf", 64, 10)
    assert (model.field.depth, model.field.width, snarf.net.depth, snarf.net.width) == (8, 256, 4, 128)
    assert (snarf.nearest_bones, snarf.solver.steps, snarf.solver.tolerance) == (5, 50, 1e-5)


@pytest.mark.parametrize("pos_enc", ["snarf", long("narf"), long("blind")])
def test_at_the_paper_size_the_loss_reaches_every_parameter(tmp_path, pos_enc):
    torch.manual_seed(0)
    chosen = settings("size=paper", f"pos_enc={pos_enc}", "snarf.offsets=true", "model.shading=implicit_AO")
    studio.ensure_subject(tmp_path / "figure", [studio.Action("a", ["train", "val_ood"], 1.0, False)], size=8)
    sample = ViewSamples(Subject(tmp_path / "figure").read_splits(["train"])["train"].views, 4, 0.3)[0]
    model = PosedMipNerf(chosen.model, chosen.pos_enc, chosen.snarf, len(figure.LIMBS))
    optimizer = make_optimizer(model, chosen.optimizer)
    for _ in range(2):  # the offsets' last layer starts at zero, and hides the others from the first step
        metrics = view_loss(model, sample, settings=chosen)
        metrics["loss"].backward()
        optimizer.step()
    assert metrics.keys() - {"loss", "mse"} == ({"bone_loss", "offset_loss"} if pos_enc == "snarf" else set())
    assert metrics["loss"] > metrics["mse"] + metrics.get("bone_loss", 0)
    assert all(optimizer.state[parameter]["exp_avg"].any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("pos_enc=nerf", "one of snarf, narf, blind"),
        ("evaluation.split=val", f"one of {', '.join(SPLITS)}[.]"),
        ("snarf.solver.tolerance=0", "'snarf.solver.tolerance' is 0"),
        ("snarf.bone_loss=-1", "'snarf.bone_loss' is -1"),
        ("backend=deepspeed deepspeed.stage=3", "cannot train under ZeRO stage 3"),
        ("backend=deepspeed deepspeed.config=zero3", "cannot train under ZeRO stage 3"),
    ],
)
def test_nonsense_is_refused(overrides, words):
    with pytest.raises(ToolkitError, match=words):
        settings(*overrides.split())
