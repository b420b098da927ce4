"""The size of a difference, which `diff` gives and a tolerance judges."""

import json
import math

import pytest
import torch

from toolkit import open_run
from toolkit.core.checkpoint.tensor_files import write_tensors
from toolkit.record.checkpoints import Checkpoints
from toolkit.record.diff.sizes import Size, size_of_values, tensor_sizes

from harness import rows, toolkit


def stored(folder, **files):
    folder.mkdir()
    with Checkpoints(folder).writing(1, {}) as partial:
        for stem, tensors in files.items():
            write_tensors(partial / f"{stem.replace('_', '-')}.safetensors", tensors)
    return Checkpoints(folder).at(1)


def relative(a, b):
    a, b = a.double(), b.double()
    return ((a - b).norm() / max(a.norm(), b.norm())).item()


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8]
)
@pytest.mark.parametrize("shape", [(), (3, 5), (70_001,)])
def test_a_tensors_size_is_that_which_torch_computes(tmp_path, dtype, shape):
    generator = torch.Generator().manual_seed(len(shape))
    a, b = ((torch.rand(shape, generator=generator) * 100).to(dtype) for _ in range(2))
    pair = stored(tmp_path / "a", model={"x": a, "pad": a + 1}), stored(tmp_path / "b", model_00001_of_00002={"x": b})
    size = tensor_sizes(*pair, ["model/x"]).by_tensor["model/x"]
    greatest = (a.double() - b.double()).abs().max().item()
    assert (size.relative, size.absolute) == pytest.approx((relative(a, b), greatest))


def test_a_part_is_swayed_neither_by_a_tensor_of_mere_noise_nor_by_one_of_another_scale(tmp_path):
    def state(noise, factor):
        moments = {"learners/m/0/exp_avg": torch.ones(4) + noise, "learners/m/0/exp_avg_sq": torch.full((4,), factor)}
        weights = {"w": torch.ones(4) + noise, "bias": torch.tensor([noise]), "mask": torch.tensor([-1e30])}
        return {"model": weights, "training_state": moments}

    a, b = stored(tmp_path / "a", **state(1e-6, 1e-9)), stored(tmp_path / "b", **state(-1e-6, 2e-9))
    sizes = tensor_sizes(a, b, ["model/w", "model/bias", "learners/m/0/exp_avg", "learners/m/0/exp_avg_sq"])
    assert sizes.by_tensor["model/bias"].relative == 2
    assert {part: size.relative for part, size in sizes.by_part.items()} == pytest.approx(
        {"weights": 2.2e-6, "optimizer state": 0.5}, rel=0.05
    )


def test_what_is_not_finite_or_cannot_be_compared(tmp_path):
    one = {"mask": [-math.inf, math.nan, 1], "blown": [1.0], "shape": [1.0], "alone": [1.0], "zero": [0.0]}
    other = {"mask": [-math.inf, math.nan, 2], "blown": [math.nan], "shape": [1.0, 1.0], "zero": [-0.0]}
    a, b = (
        stored(tmp_path / name, m={key: torch.tensor(values) for key, values in each.items()})
        for name, each in (("a", one), ("b", other))
    )
    sizes = tensor_sizes(a, b, [f"m/{name}" for name in one])
    assert list(sizes.by_tensor.values()) == [Size(0.5, 1), Size(math.inf, math.inf), None, None, Size(0, 0)]
    assert sizes.by_part == {"weights": None}
    file = b.path / "m.safetensors"
    for length in (-1, 20, 0):
        file.write_bytes(file.read_bytes()[:length])
        assert tensor_sizes(a, b, ["m/zero"]).by_tensor == {"m/zero": None}

    assert [
        size_of_values(*pair) for pair in [(1, -1.0), (0, 0.0), ("nan", "nan"), ("inf", 1), ("a", "b"), (None, 1)]
    ] == [*(Size(2, 2), Size(0, 0), Size(0, 0), Size(math.inf, math.inf), None, None)]


def test_diff_gives_the_size_of_each_difference(trained, programs):
    a, b = trained(), trained(DRIFT="formula")
    sizes = json.loads(toolkit("diff", a, b, "--json", cwd=programs, code=1).stdout)["sizes"]
    for key, place in (("first_values", 0), ("last_values", -1)):
        assert sizes[key]["loss"]["absolute"] == abs(rows(a)[place]["loss"] - rows(b)[place]["loss"])
    weights = [open_run(each).weights(checkpoint=4) for each in (a, b)]
    assert sizes["tensors"]["model/0.weight"]["relative"] == pytest.approx(relative(*(w["0.weight"] for w in weights)))
    whole = relative(*(torch.cat([each.flatten() for each in w.values()]) for w in weights))
    assert sizes["parts"]["weights"]["relative"] == pytest.approx(whole)
    said = toolkit("diff", a, b, cwd=programs, code=1).stdout
    assert f"Taken together, weights: relative {whole:.2g}" in said
    assert "Taken together, optimizer state: relative" in said
