"""The experiment through the real command, at a tiny size."""

import shutil

import numpy as np
import pytest
from PIL import Image

from harness import files_of, kill_9, rows, show, started, toolkit, wait_for_step

STEPS = 30
SIDE = 8
TINY = [
    "train",
    "mipnerf_pose",
    f"steps={STEPS}",
    "batch_size=3",
    "rays_per_view=16",
    f"data.downscale={64 // SIDE}",
    "model={intervals:6,octaves:3,field:{depth:2,width:16},shading:implicit_AO}",
    "snarf={offsets:true,net:{depth:1,width:16},solver:{steps:4}}",
    "optimizer.warmup_steps=3",
    "evaluation={every:12,views:3,chunk_size:24}",
    "checkpoint.every=5",
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A finished run of `snarf` on one rank with no workers."""
    folder = tmp_path_factory.mktemp("mipnerf_pose")
    toolkit(*TINY, "nproc=1", "run_dir=run", cwd=folder)
    return folder / "run"


def use_copy(reference, tmp_path, command):
    """Run eval or predict on a copy of the reference run, and return the folder that it wrote."""
    output = shutil.copytree(reference, tmp_path / "run") / "output"
    before = set(output.iterdir())
    toolkit(command, "run", "nproc=1", cwd=tmp_path)
    (folder,) = set(output.iterdir()) - before
    return folder


def test_training_learns_and_reports_the_psnr_of_the_pictures_that_it_writes(reference):
    scores = {row["step"]: row["val/psnr"] for row in rows(reference) if "val/psnr" in row}
    assert list(scores) == [12, 24, STEPS]
    errors = [row["mse"] for row in rows(reference)]
    assert np.mean(errors[-10:]) < 0.8 * np.mean(errors[:5])

    pairs = np.stack([Image.open(path) for path in (reference / "output/val_ood").iterdir()]) / 255
    assert pairs.shape == (3, SIDE, 2 * SIDE, 3)
    errors = np.square(pairs[:, :, :SIDE] - pairs[:, :, SIDE:]).mean(axis=(1, 2, 3))
    assert scores[STEPS] == pytest.approx(np.mean(-10 * np.log10(errors)), abs=0.03)


def test_a_kill_on_two_ranks_and_a_resume_on_three_change_nothing(reference, tmp_path):
    run_dir = tmp_path / "run"
    with started(*TINY, "nproc=2", "workers=1", "run_dir=run", cwd=tmp_path) as process:
        wait_for_step(run_dir, 8, process)
        kill_9(process)
    # The kernel may still be closing a killed process's files, the run's lock among them.
    assert show(run_dir)["status"] == "interrupted"
    toolkit("resume", "run", "nproc=3", "workers=0", cwd=tmp_path)
    assert show(run_dir)["digest"] == show(reference)["digest"]
    assert rows(run_dir) == rows(reference)
    assert files_of(run_dir / "output") == files_of(reference / "output")


def test_narf_is_the_same_on_one_rank_and_on_three(reference, tmp_path):
    for nproc in (1, 3):
        options = ["pos_enc=narf", f"data.root={reference / 'data'}", f"nproc={nproc}", f"run_dir=on{nproc}"]
        toolkit(*TINY, *options, cwd=tmp_path)
    assert show(tmp_path / "on3")["digest"] == show(tmp_path / "on1")["digest"] != show(reference)["digest"]


def test_eval_repeats_the_best_score(reference, tmp_path):
    folder = use_copy(reference, tmp_path, "eval")
    assert rows(folder)[-1]["val/psnr"] == max(row.get("val/psnr", 0) for row in rows(reference))


def test_predict_renders_every_test_pose_and_their_animation(reference, tmp_path):
    folder = use_copy(reference, tmp_path, "predict")
    assert np.stack([Image.open(path) for path in (folder / "test").iterdir()]).shape == (16, SIDE, SIDE, 3)
    with Image.open(folder / "animation.gif") as animation:
        assert animation.n_frames == 16
