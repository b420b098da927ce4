"""The experiment through the real command, at a tiny size."""

import shutil

import numpy as np
import pytest
from experiments.tiny import SIDE, SNARF
from PIL import Image

from harness import refused, rows

STEPS = 30


@pytest.fixture
def reference(once):
    return SNARF.reference(once)


def test_training_learns_and_reports_the_psnr_of_the_pictures_that_it_writes(reference):
    scores = {row["step"]: row["val/psnr"] for row in rows(reference) if "val/psnr" in row}
    assert list(scores) == [12, 24, STEPS]
    errors = [row["mse"] for row in rows(reference)]
    assert np.mean(errors[-10:]) < 0.8 * np.mean(errors[:5])

    pairs = np.stack([Image.open(path) for path in (reference / "output/val_ood").iterdir()]) / 255
    assert pairs.shape == (3, SIDE, 2 * SIDE, 3)
    errors = np.square(pairs[:, :, :SIDE] - pairs[:, :, SIDE:]).mean(axis=(1, 2, 3))
    assert scores[STEPS] == pytest.approx(np.mean(-10 * np.log10(errors)), abs=0.03)


def test_eval_repeats_the_best_score(reference, tmp_path):
    folder = SNARF.use_copy(reference, tmp_path, "eval")
    assert rows(folder)[-1]["val/psnr"] == max(row.get("val/psnr", 0) for row in rows(reference))


def test_predict_renders_every_test_pose_and_their_animation(reference, tmp_path):
    folder = SNARF.use_copy(reference, tmp_path, "predict")
    assert np.stack([Image.open(path) for path in (folder / "test").iterdir()]).shape == (16, SIDE, SIDE, 3)
    with Image.open(folder / "animation.gif") as animation:
        assert animation.n_frames == 16


@pytest.mark.long
def test_trained_weights_refuse_another_skeleton_and_a_new_run_takes_it(reference, tmp_path):
    shutil.copytree(reference, tmp_path / "run")
    for path in shutil.copytree(reference / "data", tmp_path / "other").glob("*/meta_data.npz"):
        with np.load(path) as archive:
            arrays = dict(archive)
        np.savez(path, **arrays | {"rest_tails": 1.1 * arrays["rest_tails"]})
    assert "otherwise than the trained model" in refused("eval", "run", "data.root=other", "nproc=1", cwd=tmp_path)
    SNARF.train("init_from=run", "data.root=other", "steps=1", "nproc=1", "run_dir=child", cwd=tmp_path)
