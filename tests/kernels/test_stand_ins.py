"""Each stand-in, in the place of a CPU kernel that refuses, against torch's own value and derivatives."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import assume
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from toolkit.arithmetic.kernels import catalogue, host, sums

from stand_in_cases import FAMILIES, FULL, assert_close, derivatives, for_cases, interpolation, sampling, strictly


def compare(family, refusals, case):
    order, dtypes = FAMILIES[family]
    dtype, (function, inputs) = case.one_of(*dtypes), family(case)
    inputs = [each.to(dtype) for each in inputs]
    if dtype in FULL:
        expected = derivatives(function, inputs, order, dtype)
    else:  # torch's own kernels round at each step, so the judge is float32 on the same numbers
        order = min(order, 1)
        expected = [each.to(dtype) for each in derivatives(function, [each.float() for each in inputs], order, dtype)]
    refusals.clear()
    autocast = torch.autocast("cpu", enabled=dtype == torch.float64 and case.flag())
    with strictly(), autocast, mock.patch.object(sums, "_PIECE", case.one_of(sums._PIECE, 200)):
        try:
            found = derivatives(function, inputs, order, dtype)
        except NotImplementedError:
            assume(dtype in FULL)  # the CPU lacks some forward kernels for halves
            raise
    assert refusals
    # The CPU's forward pass is not under test, and finds its places in half precision.
    first = int(family in (sampling, interpolation) and dtype not in FULL)
    assert_close(found[first:], expected[first:], dtype)


@pytest.mark.parametrize("examples", [15, pytest.param(200, marks=pytest.mark.long)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_stand_in_matches_torch(family, examples, refusals):
    for_cases(examples, partial(compare, family, refusals))


@pytest.mark.parametrize("wanted", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_sampling_at_the_cells_themselves_for_one_gradient_alone(mode, padding, wanted, refusals):
    """As a flow model does at its first step. There the gradient jumps, so it matters which side is taken."""
    inputs = [torch.randn(1, 2, 5, 5), torch.cartesian_prod(*[torch.linspace(-3, 3, 13)] * 2).view(1, 13, 13, 2)]

    def sample(changing):
        return F.grid_sample(*inputs[:wanted], changing, *inputs[wanted + 1 :], mode, padding, align_corners=True)

    expected = derivatives(sample, [inputs[wanted]], 1, torch.float32)
    with strictly():
        torch.testing.assert_close(derivatives(sample, [inputs[wanted]], 1, torch.float32), expected, rtol=0, atol=1e-4)


def test_the_stand_in_for_cudnn_samples_as_cudnn_does():
    values, grid, grad = torch.randn(2, 3, 4, 5), torch.randn(2, 6, 7, 2), torch.randn(2, 3, 6, 7)
    _, pull_back = torch.func.vjp(partial(F.grid_sample, align_corners=True), values, grid)
    found = catalogue.unchecked_on_cuda()["cudnn_grid_sampler_backward"](values, grid, grad)
    torch.testing.assert_close(found, pull_back(grad))


def test_of_reflection_pads_only_one_that_crops_always_gets_the_stand_in():
    values, backward = torch.randn(2, 4, 4), catalogue.unchecked_on_cuda()["reflection_pad2d_backward"]
    padded, pull_back = torch.func.vjp(partial(F.pad, pad=[1, 0, 0, -1], mode="reflect"), values)
    torch.testing.assert_close(backward(padded, values, [1, 0, 0, -1]), pull_back(padded)[0])
    assert backward(torch.randn(2, 4, 5), values, [1, 0, 0, 0]) is NotImplemented


def test_results_reach_the_tensors_that_the_caller_gave(refusals):
    values, index, aten = torch.randn(2, 3, 4, 4), torch.tensor([1, 1]), torch.ops.aten
    places, labels = torch.ones(2, 3, 4, 4).long(), torch.ones(2, 4, 4).long()

    def written():
        outs = [values.clone() if each < 3 else torch.empty(0) for each in range(10)]
        outs[0].scatter_reduce_(0, places, values, "prod")
        outs[1].index_reduce_(0, index, values, "mean", include_self=False)
        outs[2].scatter_(0, places, values, reduce="multiply")
        torch.cumsum(places, 1, dtype=torch.float32, out=outs[3])
        torch.histc(values, 3, out=outs[4])
        torch.median(values, 1, out=(outs[5], indices := torch.empty(0).long()))
        aten.nll_loss2d_forward.output(values, labels, None, 1, -100, output=outs[6], total_weight=outs[7])
        aten.upsample_bicubic2d_backward.grad_input(values, [4, 4], [2, 3, 2, 2], False, grad_input=outs[8])
        aten.max_unpool2d.out(values, places, [8, 8], out=outs[9])
        return [*outs, indices]

    expected = written()
    refusals.clear()
    with strictly():
        torch.testing.assert_close(written(), expected)
    assert len(refusals) == 9


def test_the_fallback_to_the_host_says_its_cost_once(refusals, caplog):
    host._say_the_cost.cache_clear()
    with strictly():
        for _ in range(2):
            torch.ones(2).scatter_reduce(0, torch.tensor([0, 0]), torch.ones(2), "prod")
    assert caplog.text.count("runs on the CPU") == 1


def test_a_compiled_function_gets_torchs_results(refusals):
    def shrink(values):
        padded = F.pad(F.interpolate(values, (9, 9), mode="bilinear"), (1, 1, 1, 1), mode="reflect")
        return F.adaptive_avg_pool2d(padded, 2).cumsum(1)

    values = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    expected = derivatives(shrink, [values], 1, torch.float32)
    refusals.clear()
    with strictly():
        found = derivatives(torch.compile(shrink, backend="eager"), [values], 1, torch.float32)
    torch.testing.assert_close(found, expected)
    assert len(refusals) == 4


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_gradient_keeps_its_layout(layout, refusals):
    grad = torch.randn(2, 3, 6, 6).contiguous(memory_format=layout)
    with strictly():
        found = torch.ops.aten.upsample_bilinear2d_backward(grad, [6, 6], [2, 3, 4, 4], False)
    assert found.is_contiguous(memory_format=layout)


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.numbers = max(self.numbers, result.untyped_storage().nbytes() // result.element_size())
        return result


def shaped(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


AT_REAL_SIZES = {
    "grid_sampler_3d_backward": (
        *(shaped(1, 12, 1, 1, 10**6), shaped(1, 12, 160, 160, 160), shaped(1, 1, 1, 10**6, 3)),
        *(0, 0, True, [True, True]),
    ),
    "upsample_linear1d_backward": (shaped(8, 32, 400_000), [400_000], [8, 32, 100_000], False),
    "upsample_bicubic2d_backward": (shaped(4, 64, 512, 512), [512, 512], [4, 64, 128, 128], False),
    "_adaptive_avg_pool2d_backward": (shaped(8, 64, 1, 3), shaped(8, 64, 1, 100_000)),
    "replication_pad1d_backward": (shaped(8, 32, 208_000), shaped(8, 32, 200_000), [4000, 4000]),
    "histc": (shaped(10**7), 1000),
    "median.dim_values": (shaped(8, 10**6), 1),
}


@pytest.mark.parametrize("name", AT_REAL_SIZES)
def test_a_stand_in_reads_no_value_and_makes_nothing_larger_than_its_inputs(name):
    """Meta tensors have no values, so a read by the host would raise."""
    with Largest() as largest:
        catalogue.refused_on_cuda()[name](*AT_REAL_SIZES[name])
    given = max(each.numel() for each in AT_REAL_SIZES[name] if isinstance(each, torch.Tensor))
    assert largest.numbers <= max(1.01 * given, sums._PIECE)
