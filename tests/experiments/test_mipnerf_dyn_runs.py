"""The experiment through the real command, at a tiny size."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from harness import files_of, kill_9, refused, rows, show, started, toolkit, wait_for_step

STEPS = 60
SIDE = 8
TINY = [
    "train",
    "mipnerf_dyn",
    f"steps={STEPS}",
    "batch_size=64",
    "micro_batch_size=16",
    f"data.downscale={64 // SIDE}",
    "model.intervals=6",
    "model.octaves=3",
    "model.field={depth:2,width:16,view_dependent:true}",
    "model.warp_net={depth:1,width:8}",
    "optimizer.warmup_steps=5",
    "evaluation={every:25,chunk_size:24,animation_frames:3}",
    "checkpoint.every=10",
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A finished run on one rank with no workers."""
    folder = tmp_path_factory.mktemp("mipnerf_dyn")
    toolkit(*TINY, "nproc=1", "workers=0", "run_dir=run", cwd=folder)
    return folder / "run"


def assert_same_results(run_dir, reference):
    assert show(run_dir)["digest"] == show(reference)["digest"]
    assert [row["step"] for row in rows(run_dir)] == list(range(1, STEPS + 1))
    assert rows(run_dir) == rows(reference)
    assert files_of(run_dir / "output") == files_of(reference / "output")


def use_copy(reference, tmp_path, *arguments):
    """Run eval or predict on a copy of the reference run, and return the folder that it wrote."""
    command, *options = arguments
    output = shutil.copytree(reference, tmp_path / "run") / "output"
    before = set(output.iterdir())
    toolkit(command, "run", *options, cwd=tmp_path)
    (folder,) = set(output.iterdir()) - before
    return folder


def test_training_learns_and_reports_the_psnr_of_the_pictures_that_it_writes(reference):
    scores = {row["step"]: row["val/psnr"] for row in rows(reference) if "val/psnr" in row}
    assert list(scores) == [25, 50, STEPS]
    losses = [row["loss"] for row in rows(reference)]
    assert np.mean(losses[-20:]) < 0.6 * np.mean(losses[:3])

    pairs = np.stack([Image.open(path) for path in sorted((reference / "output/val").iterdir())]) / 255
    assert pairs.shape == (10, SIDE, 2 * SIDE, 3)
    errors = np.square(pairs[:, :, :SIDE] - pairs[:, :, SIDE:]).mean(axis=(1, 2, 3))
    assert scores[STEPS] == pytest.approx(np.mean(-10 * np.log10(errors)), abs=0.02)
    with Image.open(reference / "output/animation.gif") as animation:
        assert animation.n_frames == 3


@pytest.mark.parametrize(("nproc", "workers"), [(2, 2), (3, 0), (4, 0)])
def test_ranks_and_workers_change_nothing(reference, tmp_path, nproc, workers):
    toolkit(*TINY, f"nproc={nproc}", f"workers={workers}", "run_dir=run", cwd=tmp_path)
    assert_same_results(tmp_path / "run", reference)


def test_a_kill_and_a_resume_on_other_ranks_change_nothing(reference, tmp_path):
    with started(*TINY, "nproc=1", "run_dir=run", cwd=tmp_path) as process:
        wait_for_step(tmp_path / "run", 15, process)
        kill_9(process)
    assert show(tmp_path / "run")["status"] == "interrupted"
    toolkit("resume", "run", "nproc=2", cwd=tmp_path)
    assert_same_results(tmp_path / "run", reference)


def test_eval_repeats_the_best_score(reference, tmp_path):
    folder = use_copy(reference, tmp_path, "eval", "nproc=1")
    assert rows(folder)[-1]["val/psnr"] == max(row.get("val/psnr", 0) for row in rows(reference))
    assert len(list((folder / "val").iterdir())) == 10


def test_eval_scores_another_split(reference, tmp_path):
    folder = use_copy(reference, tmp_path, "eval", "nproc=1", "evaluation.split=test")
    assert rows(folder)[-1].keys() == {"step", "test/psnr"}


def test_predict_renders_the_test_cameras_and_the_animation(reference, tmp_path):
    folder = use_copy(reference, tmp_path, "predict", "nproc=1")
    assert np.stack([Image.open(path) for path in (folder / "test").iterdir()]).shape == (10, SIDE, SIDE, 3)
    assert (folder / "animation.gif").is_file()


def test_a_static_scene_trains_without_a_warp_in_float64(reference, tmp_path):
    scene = shutil.copytree(reference / "data", tmp_path / "scène fixe")
    for path in scene.glob("*.json"):
        document = json.loads(path.read_text())
        for frame in document["frames"]:
            del frame["time"]
        path.write_text(json.dumps(document))
    toolkit(*TINY, "--debug", "data.root=scène fixe", "precision=fp64", cwd=tmp_path)
    (run_dir,) = tmp_path.glob("runs/mipnerf_dyn-debug-*")
    assert [path.name for path in (run_dir / "output/val").iterdir()] == ["000.png"]
    weights = load_file(next(run_dir.glob("checkpoints/*/model.safetensors")))
    assert {(name.split(".")[0], tensor.dtype.name) for name, tensor in weights.items()} == {("field", "float64")}


def test_a_broken_image_stops_the_run_before_its_first_step(reference, tmp_path):
    scene = shutil.copytree(reference / "data", tmp_path / "scene")
    (scene / "val/r_007.png").write_bytes(b"not an image")
    message = refused(*TINY, "data.root=scene", "nproc=2", "run_dir=run", cwd=tmp_path)
    assert "r_007.png is not a readable image" in message
    assert not rows(tmp_path / "run")
