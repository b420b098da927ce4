import random

import numpy as np
import pytest
import torch

from toolkit.core.seeds import RandomStreams


def draw():
    return random.getrandbits(62), int(np.random.randint(2**62)), int(torch.randint(2**62, ()))


@pytest.mark.long
def test_streams_do_not_collide_where_32_bit_seeds_would():
    """Among 200,000 seeds of 32 bits, about five pairs are equal."""
    streams, firsts = RandomStreams(0, torch.device("cpu")), set()
    for index in range(200_000):
        streams.seed("update", index)
        firsts.add(int(torch.randint(2**62, ())))
    assert len(firsts) == 200_000


def test_a_key_gives_one_stream_whatever_was_drawn_before():
    streams, results = RandomStreams(3, torch.device("cpu")), []
    for _ in range(2):
        streams.seed("step", 1)
        # Each library keeps the second of a pair of normal draws for the next call.
        results.append((random.gauss(0, 1), np.random.normal(), torch.randn(1).item(), draw()))
    assert results[0] == results[1]


def test_work_aside_leaves_the_generators_alone():
    streams = RandomStreams(0, torch.device("cpu"))
    streams.seed("step", 1)
    expected = draw()
    streams.seed("step", 1)
    with streams.aside():
        streams.seed("other")
        assert not set(draw()) & set(expected)
    assert draw() == expected


@pytest.mark.parametrize("fills_first_word", [False, True])
def test_the_streams_are_part_of_the_numerics_version(fills_first_word):
    RandomStreams(0, torch.device("cpu"), fills_first_word).seed("step", 1)
    assert draw() == (573408544609662375, 4139875321034863810, 1987754536432216613)
