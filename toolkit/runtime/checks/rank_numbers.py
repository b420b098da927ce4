"""What an experiment does with its rank and the number of ranks. Neither may reach the result."""

import ast
from types import FrameType

from toolkit.errors import ToolkitError
from toolkit.record.logged import measures_the_machine
from toolkit.record.metrics import Row
from toolkit.runtime.own_code import OwnCode, quote
from toolkit.runtime.variables.flows import Nodes, name_of, nodes_of, reached_from, timed_nodes, up_to_the_statement

_ARITHMETIC = {"int", "float", "round", "max", "min", "sqrt", "ceil", "floor", "sum", "mean"}
_TRAINING = {"learner", "loader", "steps"}


class RankNumbers:
    def __init__(self, own: OwnCode) -> None:
        self._own = own
        self._lines: set[tuple[str, int]] = set()
        self._rank_was_read = False
        # Since the last comparison: each value that was logged, and where.
        self._logged: dict[str, tuple[object, str, int]] = {}
        self._compared = self._logged

    def note_count(self, frame: FrameType) -> None:
        """`frame` asks for the number of ranks. One run cannot measure what comes of that, so its source is read."""
        file, line = frame.f_code.co_filename, frame.f_lineno
        if (file, line) in self._lines or not self._own.has_namespace(frame.f_globals):
            return
        self._lines.add((file, line))
        on_the_line = (nodes for nodes in nodes_of(file) if getattr(nodes[0], "end_lineno", None) == line)
        sources = [nodes for nodes in on_the_line if name_of(nodes[0]) in ("world_size", "get_world_size")]
        for nodes in filter(_reaches_training, reached_from(sources, file, _is_arithmetic)):
            used = getattr(nodes[0], "lineno", line)
            raise ToolkitError(
                "The experiment trains with a value that comes from the number of ranks, so its result would depend "
                "on that number. The batch size is global and gradients are its mean: scale nothing by the ranks."
                + "".join(quote(file, each) for each in dict.fromkeys((line, used)))
            )

    def note_rank(self) -> None:
        self._rank_was_read = True

    def note_logged(self, values: Row) -> None:
        """An experiment that asks for its rank may be sharing out work by itself, and logging rank 0's share."""
        for frame in self._own.frames()[:1] if self._rank_was_read else []:
            self._logged |= {name: (each, frame.f_code.co_filename, frame.f_lineno) for name, each in values.items()}

    def take_logged(self) -> dict[str, object]:
        """Those that must be equal on all ranks."""
        self._compared, self._logged = self._logged, {}
        values = {name: value for name, (value, *_) in self._compared.items() if isinstance(value, int | float)}
        return {name: value for name, value in values.items() if not measures_the_machine(name)}

    def refuse_unequal(self, by_rank: list[dict[str, object]]) -> None:
        for name in {
            name for values in by_rank for name in values if values[name] != by_rank[0].get(name, values[name])
        }:
            if name in self._compared and not self._is_timed(*self._compared[name][1:]):
                raise ToolkitError(
                    f"The ranks logged different values of '{name}', and the record would hold only rank 0's share. "
                    "Do not split the work by run.rank: run.map shares it out, and gives every rank all results."
                    + quote(*self._compared[name][1:])
                )

    def _is_timed(self, file: str, line: int) -> bool:
        others = tuple(str(module.__file__) for module in self._own.modules().values())
        statements = (node for node in timed_nodes(file, others) if isinstance(node, ast.Expr))
        return any(each.lineno <= line <= (each.end_lineno or line) for each in statements)


def _is_arithmetic(node: ast.AST) -> bool:
    is_own_call = isinstance(node, ast.Call) and (name_of(node.func) in _ARITHMETIC or not node.args)
    return is_own_call or isinstance(
        node, ast.BinOp | ast.UnaryOp | ast.Tuple | ast.Slice | ast.Subscript | ast.Attribute
    )


def _reaches_training(nodes: Nodes) -> bool:
    for node in up_to_the_statement(nodes):
        if isinstance(node, ast.Compare) or (isinstance(node, ast.keyword) and node.arg in ("workers", "prefetch")):
            return False
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            receiver = name_of(node.func.value).lower()
            if (node.func.attr in _TRAINING and "run" in receiver) or (
                node.func.attr == "update" and "learner" in receiver
            ):
                return True
    return False
