"""Reading scene folders, good and bad, and generating the default one."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_dyn import spheres
from toolkit.experiments.mipnerf_dyn.pixels import Pixels
from toolkit.experiments.mipnerf_dyn.scene import Scene
from toolkit.experiments.nerf.pictures import over_background, read_rgba

from harness import SHARED, edit_json, files_of

SHARED_DATA = SHARED / "data"
COUNTS = {"train": 3, "val": 2, "test": 1}
POSE = [[1, 0, 0, 0.5], [0, 1, 0, 0], [0, 0, 1, 4], [0, 0, 0, 1]]


@pytest.fixture
def root(tmp_path):
    """A scene of 6x4 images whose red is the frame's number and whose green is the pixel's."""
    root = tmp_path / "scène à lire"
    for split, count in COUNTS.items():
        (root / split).mkdir(parents=True)
        for index in range(count):
            rgba = np.array([(index, pixel, 0, 255) for pixel in range(24)], dtype=np.uint8).reshape(4, 6, 4)
            Image.fromarray(rgba).save(root / split / f"r_{index}.png")
        frames = [{"file_path": f"./{split}/r_{i}", "time": i / 2, "transform_matrix": POSE} for i in range(count)]
        (root / f"transforms_{split}.json").write_text(json.dumps({"camera_angle_x": math.pi / 2, "frames": frames}))
    return root


def edit(root, change, split="train"):
    edit_json(root / f"transforms_{split}.json", change)


def top(**fields):
    return lambda document: document.update(fields)


def frame(**fields):
    return lambda document: document["frames"][1].update(fields)


def drop_times(document):
    for entry in document["frames"]:
        del entry["time"]


def read(root, downscale=1):
    return Scene(root, downscale).read_splits(required=("train", "val"))


def refusal(root, downscale=1):
    with pytest.raises(ToolkitError) as caught:
        read(root, downscale)
    return str(caught.value)


def test_an_epoch_repeats_what_is_not_transparent(root):
    assert len(Pixels(read(root)["train"], object_repeats=3)) == 72
    Image.new("RGBA", (6, 4)).save(root / "train/r_1.png")
    pixels = Pixels(read(root)["train"], object_repeats=3)
    colours, counts = pixels.__getitems__(range(len(pixels))).rgba.unique(dim=0, return_counts=True)
    assert counts[colours[:, 3] > 0].tolist() == [3] * 48
    assert counts[colours[:, 3] == 0].tolist() == [24]


def test_a_batch_pairs_each_pixel_with_its_ray_and_time(root):
    pixels = Pixels(read(root)["train"])
    batch = pixels.__getitems__([0, 2 * 24 + 11])
    assert len(pixels) == 72
    assert batch.rgba.tolist() == [[0, 0, 0, 255], [2, 11, 0, 255]]
    assert batch.times.tolist() == [[0], [1]]
    assert batch.rays.origins.tolist() == [[0.5, 0, 4]] * 2
    torch.testing.assert_close(batch.rays.directions, torch.tensor([[-2.5, 1.5, -3], [2.5, 0.5, -3]]) / 3)


def test_every_split_is_rescaled_like_the_training_one(root):
    edit(root, top(near=0.5, far=1.5))
    edit(root, top(far=2.5), "test")
    splits = read(root)
    assert [(split.camera.near, split.camera.far) for split in splits.values()] == [(2, 6), (2, 6), (2, 10)]
    assert splits["val"].poses[0, :3, 3].tolist() == [2, 0, 16]


def test_a_scene_without_times_is_static_and_needs_no_test_split(root):
    assert Scene(root).moves
    edit(root, drop_times)
    (root / "transforms_test.json").unlink()
    assert not Scene(root).moves
    assert list(read(root)) == ["train", "val"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(root, encoding):
    path = root / "transforms_train.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding, newline="\r\n")
    assert read(root)["train"].times.tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("written", ["train/été 0.1", "./train/été 0.1.png", ".\\train\\été 0.1"])
def test_spellings_of_an_image_path(root, written):
    (root / "train/r_1.png").rename(root / "train/été 0.1.png")
    edit(root, frame(file_path=written))
    assert read(root)["train"].rgba(1)[0, 0, 0] == 1


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGB", (10, 20, 30), {}, [10, 20, 30, 255]),
        ("RGBA", (10, 20, 30, 40), {}, [10, 20, 30, 40]),
        ("P", (10, 20, 30), {}, [10, 20, 30, 255]),
        ("P", (10, 20, 30), {"transparency": 0}, [10, 20, 30, 0]),
        ("L", 70, {}, [70, 70, 70, 255]),
        ("LA", (70, 40), {}, [70, 70, 70, 40]),
        ("I;16", 70 * 257, {}, [70, 70, 70, 255]),
        ("1", 1, {}, [255, 255, 255, 255]),
    ],
)
def test_kinds_of_png(tmp_path, mode, colour, options, expected):
    Image.new(mode, (1, 1), colour).save(tmp_path / "a.png", **options)
    assert read_rgba(tmp_path / "a.png").tolist() == [[expected]]


def test_downscaling_ignores_the_colour_of_transparent_pixels(tmp_path):
    Image.fromarray(np.array([[(255, 0, 0, 255), (0, 255, 0, 0)]] * 2, dtype=np.uint8)).save(tmp_path / "a.png")
    on_blue = over_background(read_rgba(tmp_path / "a.png", downscale=2), torch.tensor([0.0, 0.0, 1.0]))
    torch.testing.assert_close(on_blue, torch.tensor([[[0.5, 0.0, 0.5]]]), atol=0.005, rtol=0)


def test_downscaling_keeps_the_field_of_view_and_must_divide_the_image(root):
    camera = read(root, downscale=2)["train"].camera
    assert (camera.width, camera.height, camera.lenses[0, 0].item()) == (3, 2, pytest.approx(1.5))
    assert "r_0.png is 6x4, which data.downscale=4" in refusal(root, downscale=4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda document: document.pop("camera_angle_x"), "has no 'camera_angle_x'"),
        (lambda document: document.pop("frames"), "has no 'frames'"),
        (top(camera_angle_x=39.6), "'camera_angle_x' is 39.6, but must be the horizontal field of view in radians"),
        (top(camera_angle_x="wide"), "'camera_angle_x' is 'wide', but must be a finite number"),
        (top(near=7), "'near' is 7.0 and 'far' is 6.0"),
        (top(frames=[]), "at least one frame"),
        (top(frames=["r_0"]), "frames[0] is 'r_0', but must be a JSON object"),
        (lambda document: document["frames"][1].pop("transform_matrix"), "frames[1] has no 'transform_matrix'"),
        (lambda document: document["frames"][1].pop("time"), "frames[1] has no 'time', but other frames do"),
        (drop_times, "gives its frames no 'time', but transforms_train.json does"),
        (frame(time=17), "frames[1]: 'time' is 17, but must be between 0 and 1"),
        (frame(time=math.nan), "'time' is nan"),
        (frame(file_path=None), "'file_path' is None"),
        (frame(file_path="../other/r_0"), "inside the scene's folder"),
        (frame(file_path="val/r_9"), "r_9.png"),
        (frame(transform_matrix=POSE[:3]), "4 rows of 4 finite numbers"),
        (frame(transform_matrix=[[math.inf] * 4] * 4), "4 rows of 4 finite numbers"),
        (frame(transform_matrix=np.transpose(POSE).tolist()), "rows, not columns"),
        (frame(transform_matrix=np.diag([2, 2, 2, 1]).tolist()), "no scale, shear or mirror"),
        (frame(transform_matrix=np.diag([1, 1, -1, 1]).tolist()), "no scale, shear or mirror"),
    ],
)
def test_a_bad_entry_is_named_with_its_file(root, change, words):
    edit(root, change, "val")
    message = refusal(root)
    assert words in message
    assert str(root / "transforms_val.json") in message


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("", shutil.rmtree, "is not a folder"),
        ("transforms_val.json", Path.unlink, "is missing"),
        ("transforms_train.json", lambda path: path.write_text('{"frames": ['), "is not readable as JSON"),
        ("transforms_train.json", lambda path: path.write_bytes(b'{"\xe9": 1}'), "is not readable as JSON"),
        ("transforms_test.json", lambda path: path.write_text("[]"), "is [], but must be a JSON object"),
        ("train/r_2.png", lambda path: path.write_bytes(path.read_bytes()[:50]), "is not a readable image"),
        ("test/r_0.png", lambda path: path.write_bytes(b""), "is not a readable image"),
        ("val/r_1.png", lambda path: Image.new("RGB", (4, 6)).save(path), "is 4x6, but"),
    ],
)
def test_a_bad_file_is_named(root, name, damage, words):
    damage(root / name)
    assert f"{root / name} {words}" in refusal(root)


@pytest.mark.parametrize(
    ("name", "size", "counts", "moves"),
    [("chair", (100, 100), [100, 20, 20], False), ("nrnerf_hand", (128, 96), [65, 11, 10], True)],
)
def test_real_scenes(name, size, counts, moves):
    if not (SHARED_DATA / name).is_dir():
        pytest.skip(f"needs the scene in ../shared/data/{name}")
    splits = read(SHARED_DATA / name)
    camera = splits["val"].camera
    assert [len(split) for split in splits.values()] == counts
    assert (camera.width, camera.height) == size
    assert camera.far - camera.near == pytest.approx(4)
    assert Scene(SHARED_DATA / name).moves == moves


def test_the_nearest_generated_sphere_shows_where_its_centre_projects(tmp_path):
    spheres.ensure_scene(tmp_path / "scene", {"train": 8, "val": 1}, size=32)
    split = read(tmp_path / "scene")["train"]
    angles = torch.arange(3).double() * math.tau / 3
    for index, (pose, time) in enumerate(zip(split.poses, split.times, strict=True)):
        centres = [0.7 * angles.cos(), 0.7 * angles.sin(), 0.5 * (math.tau * time + angles).sin(), angles**0]
        x, y, z, _ = torch.linalg.solve(pose, torch.stack(centres))
        nearest = z.argmax()
        scale = split.camera.lenses[index, 0] / -z[nearest]
        pixel = split.rgba(index)[int(16 - y[nearest] * scale), int(16 + x[nearest] * scale)]
        assert pixel[:3].argmax() == nearest
        assert pixel[3] == 255 and split.rgba(index)[0, 0, 3] == 0


def test_an_interrupted_generation_leaves_no_scene_and_is_redone(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    spheres.ensure_scene(tmp_path / "whole", COUNTS, size=8)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(spheres.json, "dumps", interrupt)
        spheres.ensure_scene(tmp_path / "redone", COUNTS, size=8)
    assert not (tmp_path / "redone").exists()
    spheres.ensure_scene(tmp_path / "redone", COUNTS, size=8)
    assert files_of(tmp_path / "redone") == files_of(tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["redone", "whole"]
