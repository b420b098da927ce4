"""The cells that a kernel has run, and the statement among them that made a given function or class."""

import __future__

import ast
import linecache
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, TypeVar

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


@dataclass(frozen=True)
class Piece:
    """A statement or a lambda, in its cell."""

    node: Any
    cell: "Cell"

    @property
    def place(self) -> tuple[int, int]:
        return self.cell.number, self.node.lineno

    @property
    def source(self) -> str:
        """As it was typed, unless it would mean something else outside the block that it stood in."""
        if isinstance(self.node, ast.Lambda):
            return ast.unparse(self.node)
        first = min(each.lineno for each in (self.node, *getattr(self.node, "decorator_list", ())))
        typed = textwrap.dedent("\n".join(self.cell.text.split("\n")[first - 1 : self.node.end_lineno]))
        with suppress(SyntaxError):
            if list(map(ast.dump, parse(typed).body)) == [ast.dump(self.node)]:
                return typed
        return ast.unparse(self.node)

    def has_made(self, functions: list[FunctionType]) -> bool:
        """Python compiles a method's call otherwise after an import, and %%time compiles a cell in one piece."""
        node: Any = (
            ast.copy_location(ast.Expr(self.node), self.node) if isinstance(self.node, ast.Lambda) else self.node
        )
        imports: list[Any] = [each for each in self.cell.nodes if _is_import(each)]
        flags = functions[0].__code__.co_flags & LAZY_ANNOTATIONS if functions else 0
        with suppress(SyntaxError):
            for body in ([node], [*imports, node]):
                made = list(_codes_in(compiled(ast.Module(body, []), flags)))
                if all(each.__code__ in made for each in functions):
                    return True
        return False


@dataclass(frozen=True, eq=False)
class Cell:
    number: int
    text: str
    tree: ast.Module

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(outside_functions(self.tree, enters_classes=False))


class Cells:
    def __init__(self, shell: Any) -> None:
        self._namespace, self._transform = shell.user_global_ns, shell.input_transformer_manager.transform_cell
        typed = enumerate(shell.history_manager.input_hist_parsed)
        self._newest_first = [cell for number, text in typed for cell in self._read(number, text)][::-1]
        self._bindings: dict[str, list[Piece]] = {}
        # By a variable's name, the attributes that some cell has set on it.
        self.set_attributes: dict[str, set[str]] = {}
        for cell in self._newest_first:
            for node in reversed(cell.nodes):
                for name in _bound_by(node):
                    self._bindings.setdefault(name, []).append(Piece(node, cell))
                match node:
                    case ast.Attribute(value=ast.Name(id=name), attr=attribute, ctx=ast.Store()):
                        self.set_attributes.setdefault(name, set()).add(attribute)

    def nodes(self) -> Iterator[ast.AST]:
        """All that the cells have run outside functions and classes, from the first cell on."""
        return (node for cell in reversed(self._newest_first) for node in cell.nodes)

    def imports_of(self, name: str) -> list[Piece]:
        return [each for each in self._bindings.get(name, []) if _is_import(each.node)]

    def definition(self, name: str, value: Any) -> Piece | None:
        """The statement that gave `name` this function or class. An edited cell that failed or never ran is not it."""
        pieces = self._bindings.get(name, [])
        own = [each for each in self.functions_in(value) if each.__code__.co_qualname.partition(".")[0] == name]
        if isinstance(value, type | TypeVar):
            kinds: Any = ast.ClassDef if own else (ast.ClassDef, ast.Assign)  # as a namedtuple is made
            if not is_from_a_cell(value) or value.__name__ != name:
                return None
            return self._find(own, lambda node: isinstance(node, kinds) and name in _bound_by(node))
        if not own:
            return None
        is_bare = own[0] is value
        if not is_bare and pieces and isinstance(pieces[0].node, ast.Assign):  # it was wrapped afterwards
            return None
        return self._find(
            own[:1],
            lambda node: isinstance(node, DEFINITIONS) and node.name == name and (is_bare or node.decorator_list),
        )

    def lambda_of(self, function: FunctionType) -> Piece | None:
        return self._find([function], lambda node: isinstance(node, ast.Lambda))

    def functions_in(self, value: Any, depth: int = 4) -> Iterator[FunctionType]:
        """The functions from cells that `value` is, wraps or has as methods."""
        if isinstance(value, FunctionType) and value.__globals__ is self._namespace:
            yield value
        for inner in _parts_of(value) if depth else ():
            yield from self.functions_in(inner, depth - 1)

    def _find(self, functions: list[FunctionType], fits: Callable[[Any], object]) -> Piece | None:
        # IPython keeps a cell's text under its file's name, but not that of %%time. Its history lacks silent cells.
        text = "".join(linecache.getlines(functions[0].__code__.co_filename)) if functions else ""
        number = next((each.number for each in self._newest_first if each.text.strip() == text.strip()), 0)
        cells = [*self._read(number, text), *self._newest_first]
        pieces = (Piece(node, cell) for cell in cells for node in reversed(cell.nodes) if fits(node))
        return next((each for each in pieces if each.has_made(functions)), None)

    def _read(self, number: int, text: str) -> Iterator[Cell]:
        """The cell, and the code that it hands to a magic."""
        try:
            cell = Cell(number, text, parse(text))
        except (SyntaxError, ValueError):
            return
        yield cell
        for node in cell.nodes:
            match node:
                case ast.Call(
                    func=ast.Attribute(attr="run_cell_magic" | "run_line_magic"), args=[*_, ast.Constant(str(code))]
                ):
                    with suppress(SyntaxError, RuntimeError):
                        yield from self._read(number, self._transform(code))


def is_from_a_cell(value: Any) -> bool:
    return getattr(value, "__module__", None) == "__main__"


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # the cell has shown them
        return ast.parse(text)


def compiled(tree: ast.Module, flags: int) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(tree, "<cell>", "exec", flags, dont_inherit=True)
    return code


def outside_functions(node: ast.AST, enters_classes: bool) -> Iterator[ast.AST]:
    """`node`, and all in it that is evaluated when it is."""
    yield node
    is_closed = isinstance(node, (*DEFINITIONS, ast.Lambda)) and not (enters_classes and isinstance(node, ast.ClassDef))
    for field, content in ast.iter_fields(node):
        for child in content if isinstance(content, list) else [content]:
            if isinstance(child, ast.AST) and not (is_closed and field == "body"):
                yield from outside_functions(child, enters_classes)


def name_given_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module != "__future__")


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return list(map(name_given_by, aliases))
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call()):
            return [name]
    return [node.name] if isinstance(node, DEFINITIONS) else []


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes_in(each)


def _parts_of(value: Any) -> list[Any]:
    """It reads no attribute that could run the user's code."""
    if isinstance(value, type):
        return list(vars(value).values()) if is_from_a_cell(value) else []
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    parts = []
    for cell in value.__closure__ or () if isinstance(value, FunctionType) else ():
        with suppress(ValueError):
            parts.append(cell.cell_contents)
    with suppress(AttributeError):
        parts += object.__getattribute__(value, "__dict__").values()
    return [each for each in parts if callable(each) and not isinstance(each, type)]
