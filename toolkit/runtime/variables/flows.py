"""Follow a value through one source file, from assignment to assignment."""

import ast
import linecache
from collections.abc import Callable, Iterator
from functools import cache

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
CLOCKS = frozenset({"time", "monotonic", "perf_counter", "process_time", "default_timer", "now", "elapsed_time"})
# A node, and those around it out to the module.
Nodes = list[ast.AST]


@cache
def nodes_of(file: str) -> list[Nodes]:
    def visit(nodes: Nodes) -> Iterator[Nodes]:
        yield nodes
        for child in ast.iter_child_nodes(nodes[0]):
            yield from visit([child, *nodes])

    try:
        return list(visit([ast.parse("".join(linecache.getlines(file)))]))
    except SyntaxError:  # edited while it runs
        return []


def name_of(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return name_of(node.value)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def up_to_the_statement(nodes: Nodes) -> Nodes:
    return nodes[: next(place for place, node in enumerate(nodes) if isinstance(node, ast.stmt)) + 1]


def targets_of(statement: ast.AST) -> list[ast.AST]:
    targets: list[ast.AST] = [*statement.targets] if isinstance(statement, ast.Assign) else []
    targets += [statement.target] if isinstance(statement, ast.AugAssign | ast.AnnAssign) else []
    return [each for target in targets for each in getattr(target, "elts", [target])]


def reached_from(sources: list[Nodes], file: str, passes: Callable[[ast.AST], bool] = lambda node: True) -> list[Nodes]:
    """`sources`, and each reading of a name that gets its value from them through nodes that it `passes`."""
    reached, followed = list(sources), set[tuple[str, ast.AST]]()
    for nodes in reached:
        if all(map(passes, up_to_the_statement(nodes)[1:-1])):
            for name, home in _names_given(nodes) - followed:
                followed.add((name, home))
                reached += [each for each in nodes_of(file) if _reads(each[0], name) and home in each]
    return reached


@cache
def timed_nodes(file: str, others: tuple[str, ...] = ()) -> set[ast.AST]:
    """The expressions and simple statements that hold something read from a clock, here or in the `others`."""
    elsewhere = (nodes for other in others for nodes in _timed(other, frozenset()))
    names = {name for nodes in elsewhere for name, home in _names_given(nodes) if isinstance(home, ast.Module)}
    return {node for nodes in _timed(file, frozenset(names)) for node in up_to_the_statement(nodes)}


def _timed(file: str, names: frozenset[str]) -> list[Nodes]:
    def is_source(node: ast.AST) -> bool:
        is_clock = isinstance(node, ast.Call) and name_of(node.func).removesuffix("_ns") in CLOCKS
        return is_clock or (name_of(node) in names and _reads(node, name_of(node)))

    return reached_from([nodes for nodes in nodes_of(file) if is_source(nodes[0])], file)


def _names_given(nodes: Nodes) -> set[tuple[str, ast.AST]]:
    """Those that get the value of the first node, each with the function or module in which it is known."""
    *between, statement = up_to_the_statement(nodes)
    scope = next((node for node in nodes if isinstance(node, FUNCTIONS)), nodes[-1])
    if isinstance(statement, ast.Return):
        return {(getattr(scope, "name", ""), nodes[-1])}
    targets = _targets_given(statement, between) + [each.target for each in between if isinstance(each, ast.NamedExpr)]
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(receiver, "append" | "add" | "update"))):
            targets.append(receiver)
    return {(name_of(each), nodes[-1] if isinstance(each, ast.Attribute) else scope) for each in targets}


def _targets_given(statement: ast.AST, between: Nodes) -> list[ast.AST]:
    """In `a, b = x, y`, only one of them gets the value."""
    targets, values = targets_of(statement), getattr(getattr(statement, "value", None), "elts", [])
    paired = [target for target, value in zip(targets, values, strict=False) if value in between]
    return paired if len(values) == len(targets) > 1 else targets


def _reads(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load) and name_of(node) == name
