import pytest

from toolkit.record.provenance import hardware


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "cpu"], help="run tests/gpu there; cpu checks only their logic")


@pytest.fixture(scope="session")
def device(request):
    chosen = request.config.getoption("--device", None)
    if chosen is None:
        pytest.skip("needs a GPU: run make test-gpu")
    if chosen == "cuda" and not (hardware.gpus() and hardware.torch_build()["cuda"]):
        pytest.exit("torch can use no GPU here. To learn why, run: toolkit doctor --require-gpu", returncode=1)
    return chosen


@pytest.fixture(scope="session")
def one_rank(device):
    return [f"device={device}", "nproc=1"]


@pytest.fixture(scope="session")
def many_ranks(device):
    """A rank on each card over NCCL; or, since NCCL refuses two ranks on one card, three that share it over gloo."""
    cards = len(hardware.gpus()) if device == "cuda" else 1
    return [f"device={device}", *([f"nproc={cards}"] if cards > 1 else ["nproc=3", "share_gpus=true"])]


@pytest.fixture(scope="session")
def every_card(device):
    """Always NCCL, for the backends that promise their bits at one rank count only."""
    return [f"device={device}", f"nproc={len(hardware.gpus()) if device == 'cuda' else 2}"]
