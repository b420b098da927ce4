"""Models that need the stand-ins, the autograd switch or the compiler's settings."""

import pytest
from safetensors.torch import load_file

from harness import show

pytestmark = pytest.mark.long


def assert_same_on_one_and_three_ranks(machine, models, tmp_path_factory):
    """The three are stopped midway and resumed. The compiler's caches are their own."""
    first, second = ({"TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("torchinductor_"))} for _ in range(2))
    train = ["train", "ordinary_models", f"models=[{','.join(models)}]"]
    machine.toolkit(*train, *machine.one_rank, "run_dir=one", env=first, timeout=1200)
    machine.toolkit(*train, *machine.three_ranks, "steps=4", "run_dir=three", env=second, timeout=1200)
    machine.toolkit("resume", "three", "steps=8", *machine.three_ranks, env=second, timeout=1200)

    (digest, rows), (other_digest, other_rows) = machine.result("one"), machine.result("three")
    for name in (f"{model}/loss" for model in models):
        assert [row[name] for row in rows] == [row[name] for row in other_rows], name
        assert rows[-1][name] < 0.95 * rows[0][name], name
    assert digest == other_digest
    assert machine.was_resumed("three")
    assert show(machine.folder / "three")["guarantee"] == "exact"


def test_stand_ins(machine, tmp_path_factory):
    """A U-Net, a flow, CTC, an LSTM and a gradient penalty have one digest on one rank and on three."""
    assert_same_on_one_and_three_ranks(machine, ["unet", "flow", "speech", "lstm", "critic"], tmp_path_factory)


@pytest.mark.gpu
def test_compiling(machine, tmp_path_factory):
    """A compiled model has one digest on one rank and on three."""
    assert_same_on_one_and_three_ranks(machine, ["compiled"], tmp_path_factory)
    assert list(load_file(max(machine.folder.glob("one/checkpoints/step-*")) / "compiled.safetensors")) == ["gains"]
