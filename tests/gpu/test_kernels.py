"""The stand-ins where they serve: in the place of CUDA's kernels."""

from functools import partial

import pytest
import torch
from hypothesis import assume

from toolkit.arithmetic.determinism import set_switches

from stand_in_cases import FAMILIES, FULL, assert_close, derivatives, for_cases, medians, strictly

pytestmark = [pytest.mark.long, pytest.mark.gpu]


def compare(family, case):
    order, dtypes = FAMILIES[family]
    dtype, (function, inputs) = case.one_of(*dtypes), family(case)
    assume(family is not medians or inputs[0].dim())  # torch's own deterministic gradient fails for a lone number
    compute = partial(derivatives, function, [each.to(dtype) for each in inputs], min(order, 1), dtype)
    with strictly():
        found, again = compute(), compute()
    torch.testing.assert_close(again, found, rtol=0, atol=0, equal_nan=True)
    if dtype in FULL:  # in half precision, torch's own kernels round at each step
        # Of equal values, torch's median on a GPU takes any, and so does its gradient.
        count = 1 if family is medians else None
        assert_close(found[:count], compute()[:count], dtype)


def test_stand_ins(machine):
    """Each operation with a stand-in repeats, and has the values and gradients of torch's own kernel."""
    if machine.kind != "cuda":
        pytest.skip("it needs a card")
    set_switches(kernels=True, tf32=False, cudnn_benchmark=False)
    with torch.device("cuda"):
        for family in FAMILIES:
            for_cases(50, partial(compare, family))
