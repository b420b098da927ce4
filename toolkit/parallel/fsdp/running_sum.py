"""The fixed tree's sum, for leaves that arrive from left to right."""

from torch import Tensor

from toolkit.parallel.tree import Node, subtrees


class RunningSum:
    def __init__(self, count: int) -> None:
        self._root = (0, count)
        # The finished subtrees that still wait for a sibling.
        self._sums: list[tuple[Node, Tensor]] = []

    def add(self, leaves: Tensor) -> None:
        """`leaves` has a row for each, and is used up."""
        for total in leaves:
            first = self._sums[-1][0][1] if self._sums else 0
            end = first + 1
            while self._sums and len(subtrees(self._root, range(self._sums[-1][0][0], end))) == 1:
                (first, _), left = self._sums.pop()
                total = left.add_(total)
            self._sums.append(((first, end), total))
        # A row would keep all of the rows alive.
        self._sums = [(node, total if total._base is None else total.clone()) for node, total in self._sums]

    def result(self) -> Tensor:
        ((_, total),) = self._sums
        return total
