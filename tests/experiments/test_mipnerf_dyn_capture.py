"""Scenes as instant-ngp and nerfstudio write them: one transforms.json, with calibrated lenses."""

import json
import math

import pytest
import torch
from PIL import Image

from toolkit import ToolkitError
from toolkit.experiments.mipnerf_dyn.pixels import Pixels
from toolkit.experiments.mipnerf_dyn.scene import Scene
from toolkit.experiments.nerf.cameras import orbit_pose

LENS = {"fl_x": 10.0, "fl_y": 12.0, "cx": 3.25, "cy": 2.5, "w": 8.0, "h": 4.0}
DISTORTION = {"k1": 0.06, "k2": -0.08, "k3": 0.01, "p1": -0.003, "p2": 0.002}


def capture(root, fields, own=None, count=10, distance=4, shift=0, downscale=1):
    """`own` holds keys of the frame 02. The frames are listed from the last."""
    (root / "images").mkdir(exist_ok=True)
    frames = []
    for index in reversed(range(count)):
        Image.new("RGB", (8, 4)).save(root / f"images/{index:02}.jpg")
        pose = orbit_pose(index, 0.3, distance)
        pose[:3, 3] += shift
        frames.append({"file_path": f"./images/{index:02}.jpg", "transform_matrix": pose.tolist()})
        frames[-1] |= (own or {}) if index == 2 else {}
    (root / "transforms.json").write_text(json.dumps({"aabb_scale": 4, **fields, "frames": frames}))
    return Scene(root, downscale).read_splits(required=("train", "val"))


def numbers(splits):
    return [[int(path.stem) for path in split.image_paths] for split in splits.values()]


def projected(pose, directions, lens):
    """The pixels in which OpenCV's model shows these directions."""
    right, up, back = (directions.double() @ pose[:3, :3]).T
    x, y = right / -back, up / back
    k1, k2, k3, p1, p2 = (lens.get(key, 0) for key in DISTORTION)
    r = torch.hypot(x, y)
    scale = 1 + k1 * r**2 + k2 * r**4 + k3 * r**6
    u, v = x * scale + 2 * p1 * x * y + p2 * (r**2 + 2 * x**2), y * scale + p1 * (r**2 + 2 * y**2) + 2 * p2 * x * y
    return torch.stack([lens["fl_x"] * u + lens["cx"], lens["fl_y"] * v + lens["cy"]], dim=1)


def test_the_split_is_every_eighth_frame_or_as_listed(tmp_path, capsys):
    assert numbers(capture(tmp_path, LENS)) == [[1, 2, 3, 4, 5, 6, 7, 9], [0, 8], [0, 8]]
    assert "8 frames to train, 2 to validate (every 8th by name" in capsys.readouterr().err
    listed = {"val_filenames": ["images/01.jpg"], "test_filenames": ["images/03.jpg"]}
    assert numbers(capture(tmp_path, LENS | listed, count=4)) == [[0, 2], [1], [3]]


@pytest.mark.parametrize("distortion", [{}, DISTORTION])
@pytest.mark.parametrize("downscale", [1, 2])
def test_each_ray_projects_to_its_pixel_through_its_own_frames_lens(tmp_path, distortion, downscale):
    own = {"fl_x": 14.0, "fl_y": 13.0, "cx": 4.5}
    split = capture(tmp_path, LENS | distortion | {"camera_model": "OPENCV"}, own, downscale=downscale)["train"]
    count = split.camera.pixel_count
    centres = [(x + 0.5, y + 0.5) for y in range(4 // downscale) for x in range(8 // downscale)]
    for frame, lens in enumerate([LENS | distortion, LENS | distortion | own]):
        batch = Pixels(split).__getitems__(range(frame * count, (frame + 1) * count))
        for rays in (batch.rays, split.shot(frame).rays):
            seen = projected(split.poses[frame], rays.directions, lens).float()
            torch.testing.assert_close(seen, torch.tensor(centres) * downscale, atol=1e-4, rtol=0)


def test_one_camera_stated_in_other_ways_has_the_same_bits(tmp_path):
    angle = {"camera_angle_x": 2 * math.atan(0.4) + 1e-9}
    larger = {"fl_x": 40.0, "fl_y": 40.0, "cx": 16.0, "cy": 8.0, "w": 32, "h": 16, "k1": 0, "is_fisheye": False}
    assert torch.equal(*(capture(tmp_path, each)["val"].camera.lenses for each in (angle, angle | larger)))


def test_a_capture_of_any_scale_and_origin_comes_to_the_usual_depths(tmp_path):
    usual, other = capture(tmp_path, LENS)["val"], capture(tmp_path, LENS, distance=0.3, shift=7)["val"]
    assert (other.camera.near, other.camera.far) == pytest.approx((2, 6))
    torch.testing.assert_close(other.poses, usual.poses)
    stated = capture(tmp_path, LENS | {"near": 1, "far": 5}, shift=7)["val"]
    assert (stated.camera.near, stated.poses[0, 1, 3]) == (1, 7)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"camera_model": "OPENCV_FISHEYE"}, "'camera_model' is 'OPENCV_FISHEYE'"),
        ({"is_fisheye": True}, "'is_fisheye' is True"),
        ({"k4": 0.1}, "'k4' is 0.1"),
        ({"k1": -3}, "too strong to undo"),
        ({"w": 4, "h": 8}, "another shape"),
        ({"fl_x": 0}, "above 0"),
        ({"val_filenames": ["images/77.jpg"]}, "lists images/77.jpg"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, fields, words):
    with pytest.raises(ToolkitError, match=words):
        capture(tmp_path, LENS | fields)
