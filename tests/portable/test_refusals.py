"""What has no portable form stops the run, and never passes with other bits."""

import threading

import pytest
import torch

from toolkit.errors import ToolkitError

from harness import refused


def in_autocast():
    with torch.autocast("cpu"):
        return torch.ones(2, 2) @ torch.ones(2, 2)


def of_another_library():
    library = torch.library.Library("elsewhere", "DEF")
    library.define("blur(Tensor x) -> Tensor")
    library.impl("blur", torch.clone, "CPU")
    return torch.ops.elsewhere.blur(torch.ones(2))


REFUSED = {
    "The operation _linalg_svd has": lambda: torch.linalg.svdvals(torch.eye(2)),
    "The operation _fft_r2c has": lambda: torch.fft.rfft(torch.ones(4)),
    "The operation i0 has": lambda: torch.i0(torch.arange(3)),
    "The operation poisson has": lambda: torch.poisson(torch.ones(3)),
    "The operation abs in complex64 has": lambda: (torch.ones(2) * 1j).abs(),
    "The operation _softmax in bfloat16 has": lambda: torch.ones(2, dtype=torch.bfloat16).softmax(0),
    "The operation _sparse_coo_tensor": lambda: torch.sparse_coo_tensor([[0]], [1.0], [2], check_invariants=False),
    "The operation elsewhere::blur has": of_another_library,
    "torch.autocast has": in_autocast,
}


@pytest.fixture(scope="module", autouse=True)
def _portable(portable):
    with portable():
        yield


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_by_name(message):
    with pytest.raises(ToolkitError, match=message):
        REFUSED[message]()


def test_every_thread_is_covered():
    drawn = []

    def draw():
        drawn.append(torch.randn(3, generator=torch.Generator().manual_seed(0)))

    thread = threading.Thread(target=draw)
    thread.start()
    thread.join()
    draw()
    assert torch.equal(*drawn)


def test_compiled_code_runs_as_it_is_written():
    values = torch.linspace(0, 3, 50)
    assert torch.equal(torch.compile(lambda x: x.exp().sum())(values), values.exp().sum())


def test_a_run_stops_with_the_users_line(tmp_path):
    (tmp_path / "spectrum.py").write_text("import torch\n\ndef main(run):\n    print(torch.fft.rfft(torch.ones(4)))\n")
    (tmp_path / "spectrum.yaml").write_text("entry: spectrum.main\narithmetic: portable\n")
    said = refused("train", "spectrum.yaml", "nproc=1", cwd=tmp_path)
    assert "has no portable form" in said
    assert "spectrum.py:4: print(torch.fft.rfft(torch.ones(4)))" in said
