import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.core.data.order import SampleOrder, WeightedOrder

SIZES = st.integers(1, 200) | st.sampled_from([2**16, 2**16 + 1, 70_001, 2**18])


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(size=SIZES, seed=st.integers(0, 2**40), epoch=st.integers(0, 10**9), offset=st.integers(0, 10**6))
def test_each_epoch_is_a_permutation_that_can_be_entered_anywhere(size, seed, epoch, offset):
    two_epochs = SampleOrder(size, True, seed, "loader").indices(epoch * size, 2 * size)
    assert sorted(two_epochs[:size]) == sorted(two_epochs[size:]) == list(range(size))
    start = offset % size
    resumed = SampleOrder(size, True, seed, "loader").indices(epoch * size + start, min(size, 50))
    assert resumed == two_epochs[start : start + len(resumed)]


@pytest.mark.parametrize("size", [5_000, 3_000_000_000])
def test_the_order_looks_random(size):
    first, second = (np.array(SampleOrder(size, True, 0, "loader").indices(at, 5_000)) / size for at in (0, size))
    for other in (np.arange(5_000), second, np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.05
    assert np.histogram(first, 10, (0, 1))[0].min() > 420


def test_the_order_is_part_of_the_numerics_version():
    assert SampleOrder(10, True, 0, "loader 1").indices(0, 10) == [3, 0, 2, 7, 6, 1, 4, 5, 9, 8]
    assert SampleOrder(10**6, True, 0, "loader 1").indices(0, 3) == [585041, 681912, 481556]


def test_weighted_draws_follow_their_weights_from_any_position():
    order = WeightedOrder([0, 1, 3, 0], 4, 0, "loader")
    draws = order.indices(0, 40_000)
    assert np.bincount(draws, minlength=4) / 40_000 == pytest.approx([0, 0.25, 0.75, 0], abs=0.01)
    assert set(draws) == {1, 2}
    assert order.indices(777, 10) == draws[777:787]
