import contextlib

import pytest
import torch

from toolkit.arithmetic.portable.install import portable_arithmetic


@pytest.fixture(scope="session")
def portable():
    """`with portable():` puts this process's torch into the state of a portable rank's."""

    @contextlib.contextmanager
    def enter():
        was_deterministic, threads = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
        torch.use_deterministic_algorithms(True)
        torch.set_num_threads(1)
        try:
            with portable_arithmetic(torch.device("cpu")):
                yield
        finally:
            torch.use_deterministic_algorithms(was_deterministic)
            torch.set_num_threads(threads)

    return enter
