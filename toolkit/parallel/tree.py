"""The fixed binary tree in which micro-batches are summed, and each rank's part of it."""

from collections.abc import Callable, Container
from typing import TypeVar

T = TypeVar("T")
# The leaves from the first index up to, and not including, the second.
Node = tuple[int, int]


def share_of(count: int, rank: int, world_size: int) -> range:
    """A rank's contiguous run of `count` items. Rounding up gives rank 0 the first item, even among idle ranks."""
    return range(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


def subtrees(node: Node, leaves: range) -> list[Node]:
    """The largest nodes at or below `node` that lie wholly inside `leaves`, from left to right."""
    first, end = node
    if not leaves or end <= leaves.start or leaves.stop <= first:
        return []
    if leaves.start <= first and end <= leaves.stop:
        return [node]
    return [found for child in _children(node) for found in subtrees(child, leaves)]


def fold(node: Node, known: Container[Node], value_of: Callable[[Node], T], add: Callable[[T, T], T]) -> T:
    """Sum the tree below `node`, left to right, descending until a leaf or a node in `known`."""
    if node in known or node[1] - node[0] == 1:
        return value_of(node)
    left, right = _children(node)
    return add(fold(left, known, value_of, add), fold(right, known, value_of, add))


def additions_after(node: Node) -> list[int]:
    """For each leaf below `node`, from left to right, how many of `fold`'s additions can be made once it is there."""
    if node[1] - node[0] == 1:
        return [0]
    left, right = map(additions_after, _children(node))
    return [*left, *right[:-1], right[-1] + 1]


def _children(node: Node) -> tuple[Node, Node]:
    middle = (node[0] + node[1]) // 2
    return (node[0], middle), (middle, node[1])
