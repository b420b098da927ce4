import importlib.util

import pytest
import torch

from harness import ROOT


@pytest.fixture(scope="module")
def refusals():
    """The stand-ins for CUDA are on the CPU's key. Gives the names of the operations refused so far."""
    spec = importlib.util.spec_from_file_location("like_cuda", ROOT / "tests/gpu/project/like_cuda.py")
    spec.loader.exec_module(like_cuda := importlib.util.module_from_spec(spec))
    refused = set()
    with like_cuda.refusing(refused.add):
        yield refused


@pytest.fixture(autouse=True)
def leave_torch_as_it_was():
    was_deterministic, threads = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(was_deterministic)
    torch.set_num_threads(threads)
