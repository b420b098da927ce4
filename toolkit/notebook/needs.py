"""What a statement needs of the notebook's variables, and whether these still are what it was run with."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from toolkit.notebook.cells import compiled, outside_functions, parse
from toolkit.notebook.values import literal
from toolkit.system.bytecode import globals_read


@dataclass
class Needs:
    # All of the names; those that must be set before the statement runs; and those of them that it calls.
    names: list[str] = field(default_factory=list)
    at_once: list[str] = field(default_factory=list)
    called: list[str] = field(default_factory=list)


def needs_of(source: str, flags: int) -> Needs:
    tree = parse(source)
    # Annotations that are kept as text may still be looked up, as run.settings does.
    names = [name for name, _ in globals_read(compiled(tree, 0))]
    at_once = [name for name, is_at_once in globals_read(compiled(tree, flags)) if is_at_once]
    nodes = list(outside_functions(tree, enters_classes=True))
    callees = [each.func for each in nodes if isinstance(each, ast.Call)]
    callees += [decorator for each in nodes for decorator in getattr(each, "decorator_list", ())]
    called = {each.id for callee in callees for each in ast.walk(callee) if isinstance(each, ast.Name)}
    return Needs(list(dict.fromkeys(names)), at_once, [name for name in at_once if name in called])


def dotted_names(source: str) -> Iterator[list[str]]:
    """Such as `PIL.Image.open`, which works only once some cell has imported `PIL.Image`."""
    for node in ast.walk(parse(source)):
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts, node = [node.attr, *parts], node.value
        if parts and isinstance(node, ast.Name):
            yield [node.id, *parts]


def outdated_part(node: ast.AST, value: Any, namespace: dict[str, Any], passed_over: set[str]) -> str | None:
    """A default or a class's attribute that would get another value if its statement ran now."""
    for label, expression, held in _settled_at_definition(node, value):
        is_harmless = not any(isinstance(each, ast.Call | ast.NamedExpr | ast.Lambda) for each in ast.walk(expression))
        if label in passed_over or not is_harmless:
            continue
        try:
            now = eval(ast.unparse(expression), namespace, dict(vars(value)) if isinstance(value, type) else {})
        except NameError:
            return label
        except Exception:
            continue
        is_comparable = literal(held) is not None or isinstance(expression, ast.Name | ast.Attribute)
        if now is not held and is_comparable and (literal(now) or "") != literal(held):
            return label
    return None


def _settled_at_definition(node: ast.AST, value: Any) -> Iterator[tuple[str, ast.expr, Any]]:
    if isinstance(node, ast.FunctionDef | ast.Lambda) and isinstance(value := _unwrapped(value), FunctionType):
        arguments, by_keyword = node.args, value.__kwdefaults__ or {}
        labels = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
        yield from zip(labels[::-1], arguments.defaults[::-1], (value.__defaults__ or ())[::-1], strict=False)
        for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            if default and argument.arg in by_keyword:
                yield argument.arg, default, by_keyword[argument.arg]
    for statement in node.body if isinstance(node, ast.ClassDef) and isinstance(value, type) else ():
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield from _settled_at_definition(statement, vars(value).get(name))
            case ast.Assign([ast.Name(name)], given) | ast.AnnAssign(ast.Name(name), value=ast.expr() as given):
                # An Enum or a named tuple puts something else in the value's place.
                if literal(held := vars(value).get(name, ...)) is not None:
                    yield name, given, held


def _unwrapped(value: Any) -> Any:
    is_function: bool = isinstance(value, FunctionType | staticmethod | classmethod)
    return inspect.unwrap(value) if is_function else value
