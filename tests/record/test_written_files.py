"""Two files that a script wrote are compared by what they hold, and reading them runs no code."""

import argparse
import datetime
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from toolkit.record.diff.contents import ContentReader
from toolkit.record.diff.written import Written, compare_written, own_folders
from toolkit.record.files import sha256_of

TORCH_FORMATS = [torch.save, partial(torch.save, _use_new_zipfile_serialization=False)]


def written(root):
    names = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
    reader = ContentReader(own_folders(names, root), (time.time() - 600, time.time()))
    contents = {name: reader.read(root / name) for name in names}
    return Written({name: sha256_of(root / name) for name in names}, contents, own_folders(names, root))


@pytest.fixture
def compare(tmp_path):
    """Takes, for each of two runs, what it saves by the file's name."""

    def run(save, *runs, ignore=()):
        root = tmp_path / str(len(list(tmp_path.iterdir())))
        for side, files in zip("ab", runs, strict=True):
            for name, content in files.items():
                (root / side / name).parent.mkdir(parents=True, exist_ok=True)
                save(content, root / side / name)
        return compare_written(written(root / "a"), written(root / "b"), ignore)

    return run


def write_text(text, path):
    path.write_text(text)


def checkpoint(folder="/logs/monday", **changes):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU())
    model.itself = [model]
    return {
        "model": model,
        "half": torch.arange(6).bfloat16().view(2, 3).T,
        "empty": torch.ones(0),
        "sparse": torch.eye(2).to_sparse(),
        "view": torch.tensor([1.0, len(folder)])[:1],
        "array": np.arange(3.0),
        "score": np.float64(0.5),
        "epoch": 3,
        "labels": ["cat", "dog"],
        "held_out": [Path(folder, "1.png")],
        "replay": {"memory": [(1, 0.5)]},
        "wandb_run_name": folder[-6:],
        "note": f"{time.ctime(1e9 + 1e5 * len(folder))}, by train.py --out={folder}",
        "options": argparse.Namespace(out=Path(folder), tags={"a", "b"}, lr=0.1),
        "best": {f"{folder}/a.ckpt": torch.tensor(0.25)},
        "made": (datetime.datetime.now(), time.time()),
        "time_elapsed": {"train": len(folder) / 7},
    } | changes


@pytest.mark.parametrize("save", TORCH_FORMATS, ids=["zip", "legacy"])
def test_paths_and_times_in_a_checkpoint_are_named_and_do_not_count(compare, save):
    found = compare(save, {"a.ckpt": checkpoint()}, {"a.ckpt": checkpoint("/other/logs/tuesday")})
    assert not found.unequal
    assert found.passed_over == {
        "a.ckpt": ["best.*", "held_out.*", "made.*", "note", "options.out", "time_elapsed.train", "wandb_run_name"]
    }


@pytest.mark.parametrize("save", TORCH_FORMATS, ids=["zip", "legacy"])
@pytest.mark.parametrize(
    ("key", "value", "entry"),
    [
        ("half", torch.arange(6).bfloat16().view(3, 2), "half"),
        ("half", torch.arange(6).bfloat16().view(2, 3).T.view(torch.int16), "half"),
        ("view", torch.ones(1).nextafter(torch.tensor(2.0)), "view"),
        ("sparse", (2 * torch.eye(2)).to_sparse(), "sparse.1"),
        ("array", np.arange(3.0) + 1, "array.*"),
        ("score", np.float64(0.25), "score"),
        ("epoch", 4, "epoch"),
        ("labels", ["dog", "cat"], "labels.*"),
        ("held_out", [Path("/logs/monday/2.png")], "held_out.*"),
        ("replay", {"memory": [(1, 0.25)]}, "replay.memory.*.*"),
        ("note", f"{time.ctime(1e9)}, by other.py --out=/logs/monday", "note"),
        ("best", {"/logs/monday/a.ckpt": torch.tensor(0.5)}, "best.0"),
        ("memory", torch.ones(1), "memory"),
    ],
)
def test_any_tensor_number_or_text_counts_unless_it_is_ignored(compare, save, key, value, entry):
    runs = {"a.pt": checkpoint()}, {"a.pt": checkpoint(**{key: value})}
    assert compare(save, *runs).differing == {"a.pt": [entry]}
    assert not compare(save, *runs, ignore=[f"{key}*"]).unequal


def test_a_whole_model_differs_by_a_weight_or_a_layer(compare):
    other, third = checkpoint(), checkpoint()
    other["model"][0].bias.data += 1
    third["model"][1] = torch.nn.Tanh()
    for changed, entry in ((other, "model._modules.0._parameters.bias"), (third, "model._modules.1")):
        assert entry in compare(torch.save, {"a.pt": checkpoint()}, {"a.pt": changed}).differing["a.pt"]


@pytest.mark.parametrize(
    "save",
    [
        lambda pair, path: safetensors.torch.save_file({"w": pair[0]}, path, {"note": pair[1]}),
        lambda pair, path: np.savez_compressed(path, w=pair[0].numpy(), note=pair[1], more={"by": pair[1]}),
        lambda pair, path: torch.save({"w": pair[0].to(torch.float8_e4m3fn), "note": pair[1]}, path),
    ],
    ids=["safetensors", "npz", "float8"],
)
def test_other_formats_are_compared_by_their_tensors(compare, save):
    first = {"a.npz": (torch.ones(2), "0.91 at 12:00:00")}
    assert compare(save, first, {"a.npz": (torch.ones(2), "0.91 at 18:30:00")}).passed_over["a.npz"]
    assert compare(save, first, {"a.npz": (torch.ones(2), "0.87 at 12:00:00")}).differing["a.npz"]
    assert "w" in compare(save, first, {"a.npz": (torch.zeros(2), "0.91 at 12:00:00")}).differing["a.npz"]


def test_a_checkpoint_that_points_at_another_of_its_runs_folders_differs(compare):
    one = torch.ones(1)
    runs = ({"at10/x": one, "at20/x": one, "last": {"w": one, "best": f"/logs/{best}"}} for best in ("at10", "at20"))
    assert compare(torch.save, *runs).unequal == ["last"]


def test_without_tensors_the_text_is_the_result(compare):
    assert compare(torch.save, {"a.pt": ["cat"]}, {"a.pt": ["dog"]}).unequal == ["a.pt"]


@pytest.mark.parametrize("save", TORCH_FORMATS, ids=["zip", "legacy"])
def test_reading_runs_no_code(compare, save, tmp_path):
    class Eager:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    found = compare(save, *({"a.pt": {"w": torch.ones(1), "eager": Eager(), "host": host}} for host in "xy"))
    assert found.passed_over == {"a.pt": ["host"]}
    assert not (tmp_path / "ran").exists()


def test_a_damaged_checkpoint_is_compared_by_its_bytes(compare):
    def save_cut(content, path):
        TORCH_FORMATS[1](content, path)
        path.write_bytes(path.read_bytes()[:-1])

    assert compare(save_cut, {"a.pt": torch.ones(2)}, {"a.pt": torch.zeros(2)}).differing == {"a.pt": []}


@pytest.mark.parametrize(
    ("a", "b", "unequal"),
    [
        ({"v_01/a.yaml": "in v_01"}, {"v_02/a.yaml": "in v_02"}, []),
        ({"m_20260101-1200.txt": "1", "last.ckpt": "2"}, {"m_20260102-0900.txt": "1", "last-v1.ckpt": "2"}, []),
        ({"a/x": "1", "b/x": "2"}, {"c/x": "2", "d/x": "1"}, []),
        ({"a/1/x": "1", "a/2/x": "2"}, {"b/1/x": "2", "b/2/x": "1"}, ["a/1/x", "a/2/x"]),
        ({"a/x": "1", "b/x": "1"}, {"c/x": "1"}, ["b/x"]),
        ({"loss_0.31": ""}, {"loss_0.35": ""}, ["loss_0.31", "loss_0.35"]),
        ({"at10/x": "", "at20/x": "", "best": "at10"}, {"at10/x": "", "at20/x": "", "best": "at20"}, ["best"]),
    ],
)
def test_files_are_paired_across_dated_names(compare, a, b, unequal):
    assert compare(write_text, a, b).unequal == unequal
