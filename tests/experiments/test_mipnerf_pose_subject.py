"""Reading folders in the animal format, good and bad, and generating the default one."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_pose import figure, studio
from toolkit.experiments.mipnerf_pose.subject import SPLITS, Subject
from toolkit.experiments.mipnerf_pose.training import ViewSamples

from harness import files_of

# Off centre, with skew and unequal focal lengths. The camera stands at (0, -4, 0) and looks along +y.
INTRIN = [[20, 1, 7], [0, 24, 3], [0, 0, 1]]
EXTRIN = [[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 4], [0, 0, 0, 1]]
CAMERAS = ("c2", "c10", "c3", "c1")
ACTIONS = [studio.Action("a", ["train", "train", "val_ood"], 1.0, False), studio.Action("b", ["test"] * 2, 1.0, True)]


@pytest.fixture
def root(tmp_path):
    """Images of 12x8 pixels, in which a bone at the origin is opaque. Red is the frame, and green the pixel."""
    root = tmp_path / "lièvre brun"
    for action in ("run", "sit down"):
        for camera in CAMERAS:
            (root / action / "image" / camera).mkdir(parents=True)
            for frame in range(3):
                rgba = np.array([(frame, pixel, 0, 0) for pixel in range(96)], dtype=np.uint8).reshape(8, 12, 4)
                rgba[2:4, 6:8, 3] = 255
                Image.fromarray(rgba).save(root / action / "image" / camera / f"{frame:08d}.png")
        cameras = {name: {"intrin": INTRIN, "extrin": EXTRIN} for name in CAMERAS}
        (root / action / "camera.json").write_text(json.dumps({str(frame): cameras for frame in range(3)}))
        posed = np.tile(np.eye(4, dtype=np.float32), (3, 3, 1, 1))
        posed[..., 1, 3] = np.arange(3)[:, None] / 10
        posed[:, 1] = 0  # a control bone, which has no weight
        np.savez(
            root / action / "meta_data.npz",
            rest_matrixs=posed[0],
            rest_tails=np.eye(3) / 10,
            pose_matrixs=posed,
            pose_tails=posed[..., :3, 3] + np.eye(3) / 10,
            lbs_weights=[[1, 0, 0], [0.5, 0, 0.5]],
        )
    (root / "splits").mkdir()
    for name, lines in {
        "train": "run 0\nrun 2\n",
        "val_ind": "run 1",
        "val_ood": "sit down 1",
        "test": "run 1",
    }.items():
        (root / "splits" / f"{name}.txt").write_text(lines)
    return root


def read_checked(root, required=tuple(SPLITS), downscale=1):
    splits = Subject(root, downscale).read_splits(required)
    for split in splits.values():
        for view in split.views:
            view.check(world_dist=0.3)
    return splits


def listed(split):
    return [(view.image.parents[2].name, view.frame, view.image.parent.name) for view in split.views]


def test_splits_take_their_frames_and_alternate_cameras_in_text_order(root):
    splits = read_checked(root)
    assert listed(splits["train"]) == [("run", 0, "c1"), ("run", 0, "c2"), ("run", 2, "c1"), ("run", 2, "c2")]
    assert listed(splits["val_view"]) == [("run", 0, "c10"), ("run", 0, "c3"), ("run", 2, "c10"), ("run", 2, "c3")]
    assert listed(splits["val_ood"]) == [("sit down", 1, "c10"), ("sit down", 1, "c3")]
    assert listed(splits["test"]) == [("run", 1, "c10")]
    assert [split.name for split in splits.values()] == ["train", "val_view", "val_ind", "val", "test"]
    assert [len(splits["train"].at_most(count)) for count in (3, 9)] == [3, 4]


def test_only_weighted_bones_are_kept_and_the_frame_number_picks_the_pose(root):
    pose = read_checked(root)["train"].shot(2).moment
    torch.testing.assert_close(pose.bones.tails, torch.tensor([[0.1, 0.2, 0], [0, 0.2, 0.1]]))
    torch.testing.assert_close(pose.from_rest[:, :, 3], torch.tensor([[0, 0.2, 0], [0, 0.2, 0], [0, 0, 0]]))


@pytest.mark.parametrize("downscale", [1, 2])
def test_points_on_a_ray_project_to_its_pixel_centre_at_their_depth(root, downscale):
    shot = read_checked(root, downscale=downscale)["train"].shot(0)
    assert (shot.height, shot.width) == (8 // downscale, 12 // downscale)
    points = (shot.rays.origins + 3 * shot.rays.directions).numpy()
    projected = np.c_[points, np.ones(len(points))] @ np.array(EXTRIN)[:3].T @ np.array(INTRIN).T / 3
    centres = [((u + 0.5) * downscale, (v + 0.5) * downscale, 1) for v in range(shot.height) for u in range(shot.width)]
    np.testing.assert_allclose(projected, centres, atol=1e-9)


def test_a_training_sample_pairs_rays_near_the_body_with_their_own_pixels(root):
    torch.manual_seed(0)
    split = read_checked(root)["train"]
    sample = ViewSamples(split.views, rays_per_view=32, world_dist=0.5)[3]
    assert sample.rgba[:, 0].tolist() == [2] * 32
    torch.testing.assert_close(sample.rays.directions, split.shot(3).rays.directions[sample.rgba[:, 1].long()].float())
    assert len(sample.pose.bones.bound(sample.rays, 0.5)[1]) == 32
    assert len(ViewSamples(split.views, rays_per_view=32, world_dist=1e-6)[3].rgba) == 32


def test_lists_may_come_from_windows_and_unused_ones_may_be_absent(root):
    expected = listed(read_checked(root)["train"])
    (root / "splits/train.txt").write_bytes("\ufeffrun\t0 \r\n\r\n  run  00000002\r\n".encode())
    (root / "splits/test.txt").unlink()
    splits = read_checked(root, required=("train", "val_ood"))
    assert list(splits) == ["train", "val_ind", "val_ood"]
    assert listed(splits["train"]) == expected


def holding(content):
    return lambda path: path.write_bytes(content)


def with_camera(**fields):
    return with_frame({name: {"intrin": INTRIN, "extrin": EXTRIN} | fields for name in CAMERAS})


def with_frame(cameras):
    return lambda path: path.write_text(json.dumps(dict.fromkeys("012", cameras)))


def with_array(key, change):
    def edit(path):
        with np.load(path) as archive:
            arrays = dict(archive)
        arrays[key] = change(arrays[key])
        np.savez(path, **{name: array for name, array in arrays.items() if array is not None})

    return edit


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("splits/train.txt", Path.unlink, "not readable"),
        ("splits/test.txt", holding(b"run \xff"), "not readable as UTF-8"),
        ("splits/val_ood.txt", holding(b"\n"), "is empty"),
        ("splits/train.txt", holding(b"run 0\n\nrun"), "line 3 is 'run', but must be 'ACTION FRAME'"),
        ("splits/train.txt", holding(b"run -1"), "line 1 is 'run -1'"),
        ("splits/train.txt", holding(b"../run 0"), "Use one of: run, sit down"),
        ("splits/train.txt", holding(b"run 3"), "lists frame 3, but .* has 3 frames"),
        ("splits/val_ood.txt", holding(b"run 2"), "'run 2' is in train.txt too"),
        ("run/camera.json", holding(b"{"), "not readable as JSON"),
        ("run/camera.json", holding(b"[]"), "must be a JSON object"),
        ("run/camera.json", holding(b"{}"), 'has no key "0", but .*train.txt, line 1'),
        ("run/camera.json", with_frame({"c1": {"intrin": INTRIN}}), "frame 0, camera 'c1' has no 'extrin'"),
        ("run/camera.json", with_frame({"c1": {"intrin": INTRIN, "extrin": EXTRIN}}), "starts at camera number 2"),
        ("run/camera.json", with_frame({"../c1": {}}), "must be the name of a folder"),
        ("run/camera.json", with_camera(intrin=np.transpose(INTRIN).tolist()), "rows, not columns"),
        ("run/camera.json", with_camera(intrin=[[0, 0, 6], [0, 9, 4], [0, 0, 1]]), "fx and fy above 0"),
        ("run/camera.json", with_camera(extrin=EXTRIN[:3]), "4 rows of 4 finite numbers"),
        ("run/camera.json", with_camera(extrin=np.diag([2, 2, 2, 1]).tolist()), "no scale"),
        ("run/meta_data.npz", Path.unlink, "not readable"),
        ("run/meta_data.npz", holding(b"not a zip"), "not readable"),
        ("run/meta_data.npz", with_array("rest_tails", lambda a: a.astype(object)), "not readable"),
        ("run/meta_data.npz", with_array("rest_matrixs", lambda a: None), "has no 'rest_matrixs'"),
        ("run/meta_data.npz", with_array("pose_tails", lambda a: a[:2]), r"\[2, 3, 3\], but must have \[3, 3, 3\]"),
        ("run/meta_data.npz", with_array("lbs_weights", lambda a: a[0]), r"as \[vertices, bones\]"),
        ("run/meta_data.npz", with_array("pose_tails", lambda a: a * math.nan), "only finite numbers"),
        ("run/meta_data.npz", with_array("pose_tails", lambda a: a.astype(str)), "only finite numbers"),
        ("run/meta_data.npz", with_array("lbs_weights", lambda a: a * 0), "weight above 0"),
        ("run/meta_data.npz", with_array("lbs_weights", lambda a: a + 1), "must be invertible"),
        ("run/meta_data.npz", with_array("pose_matrixs", lambda a: a.swapaxes(-1, -2)), "transpose them"),
        ("sit down/meta_data.npz", with_array("rest_tails", lambda a: a * 2), "share one skeleton"),
        ("run/image/c10/00000001.png", Path.unlink, "is missing"),
        ("run/image/c10/00000001.png", holding(b"not an image"), "not a readable image"),
        ("run/image/c1/00000000.png", lambda path: Image.new("RGB", (12, 8)).save(path), "background is transparent"),
    ],
)
def test_a_bad_file_is_refused_by_name(root, name, spoil, words):
    spoil(root / name)
    with pytest.raises(ToolkitError, match=words) as refusal:
        read_checked(root)
    assert str(root / name) in str(refusal.value)


@pytest.mark.parametrize("extrin", [np.linalg.inv(EXTRIN), np.diag([1, -1, -1, 1]) @ EXTRIN], ids=["inverse", "OpenGL"])
def test_cameras_in_another_convention_are_refused(root, extrin):
    with_camera(extrin=extrin.tolist())(root / "run/camera.json")
    with pytest.raises(ToolkitError, match="world-to-camera with y down"):
        read_checked(root)


@pytest.mark.parametrize("folder", ["..", "run", "absent"])
def test_a_folder_that_is_no_subject_is_refused(root, folder):
    with pytest.raises(ToolkitError, match=r"Point data\.root at one subject's folder"):
        Subject(root / folder)


def test_generated_pictures_show_capsules_around_the_stored_bones(tmp_path):
    studio.ensure_subject(tmp_path / "figure", ACTIONS, size=24)
    split = read_checked(tmp_path / "figure", required=("train",))["val_ood"]
    rays, pose, _, _ = split.shot(0)
    along = rays.origins[:, None] + torch.linspace(2.5, 5.5, 150)[:, None] * rays.directions[:, None]
    gaps = pose.bones.distances(along.flatten(0, 1).float()) - torch.tensor([limb.radius for limb in figure.LIMBS])
    clearances, alpha = gaps.reshape(24, 24, -1).amin(dim=-1), split.rgba(0)[..., 3]
    assert alpha[clearances < -0.05].unique().tolist() == [255]
    assert alpha[clearances > 0.05].unique().tolist() == [0]


def test_the_generated_subject_is_the_same_after_a_crash_and_for_any_seed_or_precision(tmp_path):
    studio.ensure_subject(tmp_path / "first", ACTIONS, size=8)
    shutil.copytree(tmp_path / "first", tmp_path / "second.partial")
    torch.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    try:
        studio.ensure_subject(tmp_path / "second", ACTIONS, size=8)
    finally:
        torch.set_default_dtype(torch.float32)
    assert files_of(tmp_path / "second") == files_of(tmp_path / "first")
