"""How the experiment's source uses a name: to quote its line, and to spare what is only ever printed.

Scopes are ignored, so a name with two meanings has the uses of both.
"""

import ast
from functools import cache
from types import FrameType

from toolkit.runtime.own_code import quote
from toolkit.runtime.variables.flows import (
    FUNCTIONS,
    Nodes,
    name_of,
    nodes_of,
    targets_of,
    timed_nodes,
    up_to_the_statement,
)
from toolkit.runtime.variables.watch import Watch

_PRINTING = frozenset(
    {"print", "pprint", "write", "write_text", "writerow", "close", "debug", "info", "warning", "warn"}
    | {"savetxt", "plot", "hist", "imshow"}
    | {"set_postfix", "set_postfix_str", "set_description", "set_description_str"}
)
_EDIT_THEIR_ARGUMENT = frozenset({"at", "put", "copyto", "heappush", "insort", "shuffle"})
# A file, and the nodes from a use of a name out to the module.
_Use = tuple[str, Nodes]


class Uses:
    """In the functions that are running, and in the files of those that `watch` has met."""

    def __init__(self, watch: Watch) -> None:
        codes = [frame.f_code for frame in watch.own.frames()] + [each.__code__ for each in watch.functions()]
        self._files = tuple(sorted({code.co_filename for code in codes}))

    def line_that_changes(self, name: str) -> str:
        """Quoted for a message; empty if the name is not found."""
        uses = self._of(name)
        changing = [use for use in uses if _is_changed_by(use[1], by_any_call=True)] or uses
        # The deepest, since a value is first set outside the loop or the function that changes it.
        deepest = max(changing, key=lambda use: sum(map(_may_repeat, use[1])), default=None)
        return quote(deepest[0], getattr(deepest[1][0], "lineno", 0)) if deepest else ""

    def mentions(self, name: str) -> bool:
        return bool(self._of(name))

    def is_only_printed(self, name: str) -> bool:
        return self.mentions(name) and not self._reads(name, {name.lstrip(".")})

    def is_read_after(self, name: str, frame: FrameType, only_in_its_loop: bool) -> bool:
        """Whether that function's own body, from the line that it is running, does more with the name than print it."""
        line, code = frame.f_lineno, frame.f_code
        for file, nodes in self._reads(name, {name.lstrip(".")}):
            loops = (each for each in nodes if isinstance(each, ast.For | ast.While))
            in_its_loop = any(each.lineno <= line <= (each.end_lineno or line) for each in loops)
            is_later = getattr(nodes[0], "lineno", 0) >= line and not only_in_its_loop
            if (file, _function_of(nodes)) == (code.co_filename, code.co_name) and (in_its_loop or is_later):
                return True
        return False

    def is_read_outside(self, name: str, functions: set[str]) -> bool:
        """Whether a function or method with another name does more with it than print it."""
        readers = {_function_of(nodes) for _, nodes in self._reads(name, {name.lstrip(".")})}
        return bool(readers - functions - {"", "__init__"})

    def _of(self, name: str) -> list[_Use]:
        """A name with a dot before it is an attribute's."""
        found = ((file, nodes) for file in self._files for nodes in _index(file).get(name.lstrip("."), []))
        return [use for use in found if isinstance(use[1][0], ast.Attribute) or not name.startswith(".")]

    def _reads(self, name: str, followed: set[str]) -> list[_Use]:
        loads = (use for use in self._of(name) if isinstance(getattr(use[1][0], "ctx", None), ast.Load))
        return [use for use in loads if not self._leads_only_to_print(*use, followed)]

    def _leads_only_to_print(self, file: str, nodes: Nodes, followed: set[str]) -> bool:
        inner = up_to_the_statement(nodes)
        # A count over a time is a speed, which is no result wherever it goes.
        quotients = (node for node in inner if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div))
        is_speed = any(each in timed_nodes(file, self._files) for each in quotients)
        if is_speed or any(map(_is_print, inner)) or _is_changed_by(nodes):
            return True
        return not any(isinstance(node, ast.Lambda) for node in inner) and self._only_prints(inner[-1], followed)

    def _only_prints(self, statement: ast.AST, followed: set[str]) -> bool:
        if isinstance(statement, ast.If):
            return all(self._only_prints(each, followed) for each in statement.body + statement.orelse)
        if isinstance(statement, ast.Expr):
            call = statement.value
            return _is_print(call) or (isinstance(call, ast.Call) and name_of(call.func) == "clear")
        if not isinstance(statement, ast.Assign | ast.AugAssign):
            return False
        names = set(map(name_of, targets_of(statement))) - followed
        # What is set and never read here is read by a library, as an optimizer's rate is.
        is_read = all(any(not _is_changed_by(nodes) for _, nodes in self._of(name)) for name in names)
        return is_read and not any(self._reads(name, followed | names) for name in names)


def _function_of(nodes: Nodes) -> str:
    return next((getattr(each, "name", "<lambda>") for each in nodes if isinstance(each, FUNCTIONS)), "")


def _is_print(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and name_of(node.func) in _PRINTING


def _is_changed_by(nodes: Nodes, by_any_call: bool = False) -> bool:
    """`name = ...`, `name[key] += ...`, or a statement such as `name.append(...)`."""
    for place, node in enumerate(nodes):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return True
        outer = nodes[place + 1]
        if isinstance(outer, ast.Call) and outer.func is node:
            return by_any_call or isinstance(nodes[place + 2], ast.Expr)
        if isinstance(outer, ast.Call) and outer.args[:1] == [node]:
            return name_of(outer.func) in _EDIT_THEIR_ARGUMENT or (by_any_call and name_of(outer.func) == "next")
        if not (isinstance(outer, ast.Attribute | ast.Subscript) and outer.value is node):
            return False
    return False


def _may_repeat(node: ast.AST) -> bool:
    return isinstance(node, (ast.For, ast.While, *FUNCTIONS)) and getattr(node, "name", "") != "__init__"


@cache
def _index(file: str) -> dict[str, list[Nodes]]:
    found: dict[str, list[Nodes]] = {}
    for nodes in nodes_of(file):
        if isinstance(nodes[0], ast.Name | ast.Attribute):
            found.setdefault(name_of(nodes[0]), []).append(nodes)
    return found
