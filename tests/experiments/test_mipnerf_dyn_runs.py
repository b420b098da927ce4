"""The experiment through the real command, at a tiny size."""

import json
import shutil

import numpy as np
import pytest
from experiments.tiny import DYN, SIDE
from PIL import Image
from safetensors.numpy import load_file

from harness import edit_json, refused, rows

STEPS = 60


@pytest.fixture
def reference(once):
    return DYN.reference(once)


def test_training_learns_and_reports_the_psnr_of_the_pictures_that_it_writes(reference):
    scores = {row["step"]: row["val/psnr"] for row in rows(reference) if "val/psnr" in row}
    assert list(scores) == [25, 50, STEPS]
    assert [row["step"] for row in rows(reference)] == list(range(1, STEPS + 1))
    losses = [row["loss"] for row in rows(reference)]
    assert np.mean(losses[-20:]) < 0.6 * np.mean(losses[:3])

    pairs = np.stack([Image.open(path) for path in sorted((reference / "output/val").iterdir())]) / 255
    assert pairs.shape == (10, SIDE, 2 * SIDE, 3)
    errors = np.square(pairs[:, :, :SIDE] - pairs[:, :, SIDE:]).mean(axis=(1, 2, 3))
    assert scores[STEPS] == pytest.approx(np.mean(-10 * np.log10(errors)), abs=0.02)
    with Image.open(reference / "output/animation.gif") as animation:
        assert animation.n_frames == 3


def test_eval_repeats_the_best_score(reference, tmp_path):
    folder = DYN.use_copy(reference, tmp_path, "eval")
    assert rows(folder)[-1]["val/psnr"] == max(row.get("val/psnr", 0) for row in rows(reference))
    assert len(list((folder / "val").iterdir())) == 10


@pytest.mark.long
def test_eval_scores_another_split(reference, tmp_path):
    folder = DYN.use_copy(reference, tmp_path, "eval", "evaluation.split=test")
    assert rows(folder)[-1].keys() == {"step", "test/psnr"}


def test_predict_renders_the_test_cameras_and_the_animation(reference, tmp_path):
    folder = DYN.use_copy(reference, tmp_path, "predict")
    assert np.stack([Image.open(path) for path in (folder / "test").iterdir()]).shape == (10, SIDE, SIDE, 3)
    assert (folder / "animation.gif").is_file()


@pytest.mark.long
def test_a_trained_field_keeps_its_scale_and_a_new_run_takes_its_own(reference, tmp_path):
    """Validation has its own depths here, so those of training could only rescale the scene."""
    scene = shutil.copytree(reference / "data", tmp_path / "scene")
    edit_json(scene / "transforms_train.json", lambda document: document.update(far=10))
    edit_json(scene / "transforms_val.json", lambda document: document.update(far=6))
    folder = DYN.use_copy(reference, tmp_path, "eval", f"data.root={scene}")
    assert rows(folder)[-1]["val/psnr"] == max(row.get("val/psnr", 0) for row in rows(reference))
    DYN.train("init_from=run", "data.root=scene", "steps=1", "nproc=1", "run_dir=child", cwd=tmp_path)
    (kept,) = tmp_path.glob("child/checkpoints/*/kept-values.json")
    assert json.loads(json.loads(kept.read_text())["scene placement"]) == [[0, 0, 0], 0.5]


def test_a_static_scene_trains_without_a_warp_in_float64(reference, tmp_path):
    scene = shutil.copytree(reference / "data", tmp_path / "scène fixe")
    for path in scene.glob("*.json"):
        document = json.loads(path.read_text())
        for frame in document["frames"]:
            del frame["time"]
        path.write_text(json.dumps(document))
    DYN.train("--debug", "data.root=scène fixe", "precision=fp64", cwd=tmp_path)
    (run_dir,) = tmp_path.glob("runs/mipnerf_dyn-debug-*")
    assert [path.name for path in (run_dir / "output/val").iterdir()] == ["000.png"]
    weights = load_file(next(run_dir.glob("checkpoints/*/model.safetensors")))
    assert {(name.split(".")[0], tensor.dtype.name) for name, tensor in weights.items()} == {("field", "float64")}


def test_a_broken_image_stops_the_run_before_its_first_step(reference, tmp_path):
    scene = shutil.copytree(reference / "data", tmp_path / "scene")
    (scene / "val/r_007.png").write_bytes(b"not an image")
    message = refused(*DYN.command("data.root=scene", "nproc=2"), cwd=tmp_path)
    assert "r_007.png is not a readable image" in message
    assert not rows(tmp_path / "run")
