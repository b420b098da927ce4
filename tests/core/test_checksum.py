import pytest
import torch

from toolkit.core.checksum import MODULUS, checksum, words_in

every_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])


def weights(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@every_dtype
def test_signs_places_and_ulps_that_cancel_in_a_sum_all_show(dtype):
    w = weights(16, 16, dtype=dtype)
    nudged = w.clone()
    bits = nudged.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])
    bits[0, 0] += 1
    bits[3, 5] -= 1
    assert len({checksum([each]) for each in (w, -w, w.T, nudged, w.flip(0))}) == 5
    assert checksum([w, -w]) != checksum([-w, w])


@every_dtype
def test_every_bit_of_a_value_shows(dtype):
    w = weights(5, dtype=dtype)
    found = {checksum([w])}
    for bit in range(8 * dtype.itemsize):
        flipped = w.clone()
        flipped.view(torch.uint8)[2 * dtype.itemsize + bit // 8] ^= 1 << bit % 8
        found.add(checksum([flipped]))
    assert len(found) == 1 + 8 * dtype.itemsize


@every_dtype
def test_it_does_not_depend_on_how_the_weights_are_cut(dtype):
    w = weights(200_003, dtype=dtype)
    assert checksum([w]) == checksum(w.split([1, 0, 70_000, 2, 130_000]))
    assert checksum([w]) == (checksum([w[:777]]) + checksum([w[777:]], words_in(777, dtype))) % MODULUS


def test_it_is_a_polynomial_of_the_words():
    """In chunks that grow and shrink."""
    w = weights(150_003, dtype=torch.float32)
    words = w.view(torch.int32).tolist()
    expected = 0
    for word in reversed(words):
        expected = (expected * 0x9E3779B5 + word + (word >> 16)) % MODULUS
    assert checksum(w.split([3, 140_000, 10_000]), start=5) == expected * 0x9E3779B5**5 % MODULUS
