"""Models that need the stand-ins, the autograd switch or the compiler's settings. They train side by side."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from harness import rows, show, toolkit

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def runs(device, one_rank, tmp_path_factory):
    """One rank straight through; and three ranks, stopped midway and resumed. The compiler's caches are their own."""
    project = shutil.copytree(Path(__file__).with_name("project"), tmp_path_factory.mktemp("models") / "project")
    three_ranks = [f"device={device}", "nproc=3", "share_gpus=true"]
    first, second = ({"TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("torchinductor_"))} for _ in range(2))
    options = {"cwd": project, "timeout": 1200}
    toolkit("train", "ordinary_models", *one_rank, "run_dir=one", env=first, **options)
    toolkit("train", "ordinary_models", *three_ranks, "steps=4", "run_dir=three", env=second, **options)
    toolkit("resume", "three", "steps=8", *three_ranks, env=second, **options)
    return project / "one", project / "three"


@pytest.mark.parametrize("model", ["unet", "flow", "speech", "lstm", "critic", "compiled"])
def test_a_model_learns_the_same_on_one_and_three_ranks(model, runs):
    one, three = ([row[f"{model}/loss"] for row in rows(run)] for run in runs)
    assert one == three
    assert one[-1] < 0.95 * one[0]


def test_the_runs_have_one_digest(runs):
    one, three = map(show, runs)
    assert one["digest"] == three["digest"]
    assert (three["guarantee"], three["attempts"][-1]["from_step"]) == ("exact", 4)


def test_a_compiled_models_weights_have_the_plain_models_names(runs):
    assert list(load_file(max(runs[0].glob("checkpoints/step-*")) / "compiled.safetensors")) == ["gains"]
