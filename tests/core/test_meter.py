import resource
from types import SimpleNamespace

import psutil
import torch

from toolkit.core.recorder import Meter


def test_the_peak_memory_is_not_that_of_the_program_which_started_the_rank(monkeypatch):
    """`ru_maxrss` outlasts an exec, so a rank of --debug would have the peak of a large notebook."""
    monkeypatch.setattr(resource, "getrusage", lambda who: SimpleNamespace(ru_maxrss=2**40))
    held = psutil.Process().memory_info().rss
    assert 0.9 * held <= Meter(torch.device("cpu"), []).usage(is_last=True)[1] < 2**40
