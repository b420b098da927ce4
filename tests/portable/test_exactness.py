"""The reasons why the bits cannot depend on the processor, and the kernels on shapes and values of any kind."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from toolkit.arithmetic.portable import grids
from toolkit.arithmetic.portable.functions import correctly_rounded
from toolkit.arithmetic.portable.table import natively

quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)
seeds, sizes = st.integers(0, 2**32 - 1), st.integers(1, 5)


@pytest.fixture(scope="module", autouse=True)
def _portable(portable):
    with portable():
        yield


def numbers(seed, *shape, spread=0):
    """Their sizes differ by up to 2 ** spread."""
    generator = np.random.default_rng([seed, *shape])
    values = generator.uniform(-1, 1, shape) * 2.0 ** generator.integers(-spread, 1, shape)
    return torch.from_numpy(np.asarray(values, np.float32))


def bits(values):
    return values.contiguous().numpy().tobytes()


def assert_close_to_float64(function, *inputs, tolerance=3e-6):
    def results(dtype):
        leaves = [each.to(dtype).requires_grad_() for each in map(torch.clone, inputs)]
        output = function(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, numbers(1, *output.shape).to(dtype))

    for ours, theirs in zip(results(torch.float32), natively(results)(torch.float64), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * max(1, abs(theirs.numpy()).max(initial=0)))


@quick
@given(seeds, st.sampled_from([0, 30, 140]), st.booleans(), st.booleans())
def test_the_longest_sum_of_products_is_exact(seed, spread, is_sliced, is_extreme):
    left, right = numbers(seed, grids.CHUNK, spread=spread), numbers(seed + 1, grids.CHUNK, spread=spread)
    if is_extreme:  # all near the top and of one sign, so that the sum needs every bit
        left, right = 1 - left.abs() / 64 - 1e-7, 1 - right.abs() / 64 - 1e-7
    rounded = natively(lambda: [grids.on_fine_grid(left, 0), *grids.in_slices(right, 0)])()
    row, *columns = rounded if is_sliced else map(natively(lambda each: grids.on_grid(each, 0)), (left, right))
    for column in columns:
        terms = row.double().numpy() * column.double().numpy()
        exact = sum(Fraction(a) * Fraction(b) for a, b in zip(row.tolist(), column.tolist(), strict=True))
        assert Fraction(terms.cumsum()[-1]) == Fraction(terms[::-1].cumsum()[-1]) == exact


@quick
@given(seeds, st.integers(5, 512), st.sampled_from([0, 40]))
def test_the_order_of_the_terms_changes_no_bit(seed, count, spread):
    left, right = numbers(seed, 3, count, spread=spread), numbers(seed, count, 4, spread=spread)
    order, places = torch.from_numpy(np.random.default_rng(seed).permutation(count)), torch.arange(count) % 3
    assert bits(left @ right) == bits(left[:, order] @ right[order])
    assert bits(right.sum(0)) == bits(right[order].sum(0))
    sums = torch.zeros(3, 4)
    assert bits(sums.index_add(0, places, right)) == bits(sums.index_add(0, places[order], right[order]))


@quick
@given(seeds, sizes, st.sampled_from([0, 1, 511, 513, 1024, 1100]), sizes)
def test_products_of_any_length(seed, height, depth, width):
    assert_close_to_float64(torch.mm, numbers(seed, height, depth), numbers(seed + 1, depth, width))


@quick
@given(seeds, st.lists(st.sampled_from([1, 2, 3, 7, 64]), min_size=1, max_size=3), st.data())
def test_sums_along_any_axes_do_not_depend_on_the_layout(seed, shape, data):
    values, axes = numbers(seed, *shape), data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    assert_close_to_float64(lambda each: each.sum(axes), values)
    assert bits(values.sum(axes)) == bits(values.transpose(0, -1).contiguous().transpose(0, -1).sum(axes))


@settings(quick, max_examples=60)
@given(seeds, st.integers(1, 3), st.booleans(), st.data())
def test_convolutions_of_any_geometry(seed, dimensions, is_transposed, data):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=dimensions, max_size=dimensions))

    groups, most = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([1, 3]))
    size, stride, padding, dilation, sides = each(1, most), each(1, 3), each(0, most - 1), each(1, 2), each(5, 6)
    extra = [data.draw(st.integers(0, step - 1)) * is_transposed for step in stride]
    weight = numbers(seed, *((2 * groups, 3) if is_transposed else (3 * groups, 2)), *size)
    pictures, geometry = numbers(seed, 2, 2 * groups, *sides), (stride, padding, dilation, is_transposed, extra, groups)
    assume(not is_transposed or all(4 * a + 1 > 2 * b for a, b in zip(stride, padding, strict=True)))
    assert_close_to_float64(lambda *each: torch.convolution(*each, *geometry), pictures, weight, numbers(0, 3 * groups))
    channels_last = pictures.movedim(1, -1).contiguous().movedim(-1, 1)
    assert len({bits(torch.convolution(each, weight, None, *geometry)) for each in (pictures, channels_last)}) == 1


@quick
@given(seeds, st.integers(3, 9), st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.booleans(), st.booleans())
def test_average_pooling_with_any_window(seed, side, size, stride, padding, rounds_up, counts_padding):
    window = size, stride, padding, rounds_up, counts_padding
    assert_close_to_float64(lambda each: functional.avg_pool2d(each, *window), numbers(seed, 2, side, 5))


@quick
@given(seeds, sizes, st.sampled_from([0.7, 1.5, 2, 3]), st.sampled_from(["nearest", "bilinear", "bicubic", "area"]))
def test_resizing_by_any_factor(seed, side, factor, mode):
    resize = lambda each: functional.interpolate(each, scale_factor=factor, mode=mode)  # noqa: E731
    assert_close_to_float64(resize, numbers(seed, 1, 2, side + 1, 4))


@pytest.mark.parametrize("name", ["exp", "log", "sin", "cos", "tanh", "erf", "sigmoid", "sqrt", "expm1", "log1p"])
def test_functions_are_correctly_rounded(name):
    values = numbers(0, 300, spread=12) * 80
    values = values.abs() if name in ("log", "sqrt", "log1p") else values
    with mpmath.workprec(100):
        wanted = [getattr(mpmath, name)(each) for each in values.tolist()]
    with mpmath.workprec(24):
        assert getattr(values, name)().tolist() == [float(+each) for each in wanted]


def test_a_library_that_is_a_little_off_changes_no_value_even_beside_a_tie():
    # Each cube has 25 bits, and so is a tie.
    bases = torch.arange(257, 322, 2).float()
    found = {
        bits(correctly_rounded(lambda x, off=off: x**3 * off, lambda context, x: x**3)(bases))
        for off in (1 - 2.0**-50, 1, 1 + 2.0**-50)
    }
    assert found == {(bases.numpy().astype(np.float64) ** 3).astype(np.float32).tobytes()}


@pytest.mark.parametrize(("name", "scale"), [("exp", 750), ("log", 1e305), ("sin", 2e6), ("cos", 2e6), ("tanh", 3)])
def test_float64_functions_are_within_a_few_last_places(name, scale):
    values = numbers(0, 400, spread=25).double() * scale
    values = torch.cat([values.abs() / scale * 3, values.abs()]) if name == "log" else values
    wanted = natively(getattr(torch, name))(values)
    np.testing.assert_allclose(getattr(values, name)(), wanted, rtol=2.0**-50, atol=1e-320)


def test_values_that_are_not_finite_come_through():
    odd = torch.tensor([-math.inf, -200.0, -0.0, 1e-42, 200.0, math.inf, math.nan])
    functions = [torch.exp, torch.log, torch.tanh, torch.sqrt, torch.relu, lambda x: x**1.5, lambda x: x.cumsum(0)]
    functions += [
        lambda x: x[:5].sum(),
        lambda x: x[1:6].sum(),
        lambda x: x[:5].softmax(0),
        lambda x: x[:1].logsumexp(0),
    ]
    functions += [lambda x: x.new_zeros(4).index_add(0, torch.tensor([0, 1, 1, 1, 2, 2, 3]), x)]
    for function in functions:
        for values in (odd, odd.double()):
            np.testing.assert_allclose(function(values), natively(function)(values), rtol=1e-6, atol=1e-44)


def test_no_zero_keeps_a_sign_that_processors_disagree_on():
    zeros = torch.tensor([-0.0, 0.0] * 20)
    results = [zeros.relu(), zeros.clamp(min=0), zeros.maximum(-zeros), zeros.amax(), -torch.ones(2, 1) @ zeros[None]]
    assert not any(each.signbit().any() for each in results)


def test_the_earlier_of_equal_values_comes_first():
    values = torch.tensor([1, 3, 3, 0, 3, 1] * 50)
    for each in (values, values.float()):
        assert each.topk(4).indices.tolist() == each.argsort(descending=True)[:4].tolist() == [1, 2, 4, 7]


def test_whole_numbers_and_16_bit_floats_keep_their_dtypes():
    whole, half = torch.arange(1, 5), torch.arange(1, 5, dtype=torch.bfloat16)
    cases = [lambda x: x + 1, lambda x: x + 0.5, lambda x: 2 - x, lambda x: x / 2, lambda x: x // 2, lambda x: x**2]
    cases += [lambda x: x**0.5, lambda x: 2**x, torch.exp, torch.sum, lambda x: x.sum(dtype=torch.float64), torch.relu]
    cases += [lambda x: x.cumsum(0), lambda x: x.clamp(max=2.5), lambda x: x[None] @ x[:, None], lambda x: x[0] + 1]
    for function in cases:
        for values in (whole, whole.to(torch.uint8), half):
            torch.testing.assert_close(function(values), natively(function)(values))
