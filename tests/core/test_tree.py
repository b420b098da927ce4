import math

from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.parallel.tree_sum import fold, subtrees
from toolkit.parallel.world import share_of


def spell(node, parts=None):
    """The sum as nested pairs, which keep its order and its brackets."""
    parts = parts or {}
    return fold(node, parts, lambda found: parts.get(found, found[0]), lambda left, right: (left, right))


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(count=st.integers(1, 300), world_size=st.integers(1, 300))
def test_any_ranks_build_the_same_sum(count, world_size):
    shares = [share_of(count, rank, world_size) for rank in range(world_size)]
    assert [index for share in shares for index in share] == list(range(count))
    assert 0 in shares[0]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    nodes = [subtrees((0, count), share) for share in shares]
    for share, own in zip(shares, nodes, strict=True):
        assert [leaf for node in own for leaf in range(*node)] == list(share)
        assert len(own) <= 2 * math.log2(len(share) + 1)
    assert spell((0, count), {node: spell(node) for own in nodes for node in own}) == spell((0, count))


def test_the_trees_shape_is_part_of_the_numerics_version():
    assert spell((0, 7)) == ((0, (1, 2)), ((3, 4), (5, 6)))
