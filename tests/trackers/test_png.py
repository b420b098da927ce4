"""What run.log takes as a picture."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from toolkit.core.picture_log import PictureLog
from toolkit.errors import ToolkitError
from toolkit.record.logged_pictures import LoggedPictures, PictureWriter

RGB = np.random.default_rng(0).integers(0, 256, (6, 7, 3), dtype=np.uint8)
CHW = torch.from_numpy(RGB).permute(2, 0, 1)


def picture_log(notices=None, checkpoint=None):
    job, world = SimpleNamespace(checkpoint=checkpoint, replay=None), SimpleNamespace(rank=0)
    return PictureLog(SimpleNamespace(job=job, world=world, notify=(notices if notices is not None else []).append))


def pixels(value, log=None):
    rest, pngs = (log or picture_log()).split({"picture": value, "loss": torch.ones(1, 1)})
    assert list(rest) == ["loss"]
    return np.asarray(Image.open(io.BytesIO(pngs["picture"])))


def test_every_usual_form_gives_the_same_pixels():
    layouts = [RGB, CHW, CHW[None], RGB[None], [CHW], Image.fromarray(RGB), Image.fromarray(RGB).convert("RGBX")]
    ranges = [RGB / 255, (CHW / 255).requires_grad_(), CHW / 127.5 - 1, CHW.float(), CHW.long(), (CHW / 255).half()]
    for value in (*layouts, *ranges, CHW.bfloat16()):
        assert np.array_equal(pixels(value), RGB)
    for value in (RGB[..., 0], RGB[..., :1], CHW[:1] / 255, Image.fromarray(RGB[..., 0].astype(np.uint16) * 257)):
        assert np.array_equal(pixels(value), RGB[..., 0])
    for mask in (CHW[0] > 99, (CHW[0] > 99).long()):
        assert np.array_equal(pixels(mask), 255 * (RGB[..., 0] > 99))
    assert pixels(torch.tensor([[-0.05, 1.05], [0, 1]])).tolist() == [[0, 255], [0, 255]]
    assert pixels(Image.new("LA", (2, 2), (9, 8)))[0, 0].tolist() == [9, 9, 9, 8]


def test_a_batch_or_a_list_is_a_grid():
    grid = pixels(torch.stack([CHW] * 5))
    assert grid.shape == (2 * 6 + 2, 3 * 7 + 4, 3)
    assert np.array_equal(grid[8:, 9:16], RGB)
    assert np.array_equal(pixels([Image.new("L", (7, 3)), CHW / 255])[:, 9:], RGB)


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (torch.zeros(3, 8, 4), "could come first or last"),
        (torch.zeros(16, 8, 8), r"has the shape \(16, 8, 8\). A picture is"),
        (torch.zeros(32, 1), "Reduce any other array"),
        (torch.zeros(0, 3, 8, 8), "A picture is"),
        (torch.zeros(2, 2, 3, 8, 8), "A picture is"),
        (CHW / 50 - 2, r"values from -[\d.]+ to [\d.]+, so it is unclear"),
        (CHW[0].long() % 10, "values from 0 to 9"),
        (torch.full((4, 4), torch.nan), "holds NaN"),
        (np.zeros((4, 4), complex), "must hold real numbers"),
        (np.broadcast_to(np.uint8(0), (9000, 9000)), "81,000,000 pixels"),
    ],
)
def test_what_is_unclear_is_refused_with_the_reason(value, said):
    with pytest.raises(ToolkitError, match=said):
        pixels(value)


def test_a_later_picture_out_of_range_is_mentioned_once_and_does_not_end_the_run():
    log = picture_log(notices := [])
    pixels(CHW, log)
    for _ in range(2):
        assert pixels(torch.tensor([[-3, 7], [torch.nan, -1]]), log).tolist() == [[0, 255], [0, 51]]
    assert len(notices) == 1
    assert pixels(torch.full((2, 2), 5.0), picture_log(checkpoint="step-1")).min() == 255


def test_a_resume_drops_later_pictures_and_any_name_stays_in_the_folder(tmp_path):
    names = ["../../up", "/root", "a/b", "a b", "é" * 300, "", "\udcff\0"]
    writer = PictureWriter(tmp_path, -1)
    for step in (1, 2):
        writer.write(step, dict.fromkeys(names, b"first"))
    PictureWriter(tmp_path, 1).write(1, {"a b": b"again", "more": b"again"})
    stored = list(LoggedPictures(tmp_path).from_step(0))
    assert [(step, name) for step, name, _ in stored] == [(1, name) for name in (*names, "more")]
    assert sorted(path for _, _, path in stored) == sorted(tmp_path.glob("pictures/*/*"))
    assert [name for _, name, path in stored if path.read_bytes() == b"again"] == ["a b", "more"]
