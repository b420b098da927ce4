"""First a stand-in whose result gives it away, then the real ones."""

import warnings

import torch
from torch.nn import functional

import toolkit
from toolkit.arithmetic.kernels import dispatch


def put(place=0, accumulate=False):
    return torch.zeros(2).put_(torch.tensor([place]), torch.ones(1), accumulate).tolist()


dispatch.install("CPU", {"put_": lambda target, *rest: torch.full_like(target, -1)})
dispatch.replace("CPU", {"flip": lambda values, dims: -values})
assert (put(), torch.ones(1).flip(0)) == ([1, 0], 1)

torch.use_deterministic_algorithms(True, warn_only=True)
with warnings.catch_warnings(record=True) as said:
    assert (put(), torch.ones(1).flip(0)) == ([1, 0], 1)
assert "put_ does not have a deterministic implementation" in str(said[0].message)

torch.use_deterministic_algorithms(True)
assert (put(), torch.ones(1).flip(0)) == ([-1, -1], -1)
assert put(accumulate=True) == [1, 0]
try:
    print("a place that does not exist gave", put(place=7, accumulate=True))
except IndexError:
    dispatch._libraries.clear()

toolkit.seed_everything(0)
assert not torch.autograd.is_multithreading_enabled()
pooled = functional.max_pool1d(torch.arange(4.0).view(1, 4), 2, return_indices=True)
print("unpooled", functional.max_unpool1d(*pooled, 2).flatten().tolist())
quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.quint8)
quantized.resize_(4)
