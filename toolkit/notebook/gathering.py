"""Follow a function's names through a kernel's variables, and find a statement that gives each of them again.

It goes by what the variables hold now, and never by the order of the cells, which may have run in any.
"""

import ast
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from inspect import getattr_static
from types import FunctionType, ModuleType
from typing import Any

from toolkit.notebook.cells import LAZY_ANNOTATIONS, Cells, Piece, is_from_a_cell, name_given_by
from toolkit.notebook.needs import Needs, dotted_names, needs_of, outdated_part
from toolkit.notebook.secrets import without_secret_comments
from toolkit.notebook.values import NotCarried, Survey, literal

IMPORT, VALUE, DEFINITION = range(3)
_MISSING = object()


@dataclass
class Item:
    """A variable, or an attribute that a cell has set on one. Without `source`, it is a value to be copied."""

    kind: int
    value: Any
    source: str | None = None
    needs: Needs = field(default_factory=Needs)
    survey: Survey | None = None
    # The expressions in a value's pickle, one on each line.
    references: str = ""
    # The cell and the line of a definition or an import.
    place: tuple[int, int] = (0, 0)


class Gathering:
    def __init__(self, shell: Any, wanted: list[str]) -> None:
        self.namespace: dict[str, Any] = shell.user_global_ns
        self.flags: int = shell.compile.flags & LAZY_ANNOTATIONS
        self.items: dict[str, Item] = {}
        # By name: why it cannot be carried, and what uses it.
        self.refusals: dict[str, str] = {}
        self.users: dict[str, str] = dict.fromkeys(wanted, "")
        self.submodules: set[str] = set()
        self.cells, self._of_ipython = Cells(shell), shell.user_ns_hidden
        self._definitions: dict[str, Piece | None] = {}
        self._expressions: dict[int, tuple[Any, str | None]] = {}
        self._names: dict[int, list[str]] = {}
        for name, value in self.namespace.items():
            self._names.setdefault(id(value), []).append(name)
        waiting = list(self.users)
        for name in waiting:
            try:
                item = self._item(name)
            except NotCarried as refusal:
                self.refusals[name] = str(refusal)
                continue
            if item:
                self.items[name] = item
                waiting += (new := [each for each in dict.fromkeys(item.needs.names) if each not in self.users])
                self.users |= dict.fromkeys(new, name)

    def expression_for(self, value: Any) -> str | None:
        """For a module, or a function or class from a cell. No rank could follow the name that pickle gives it."""
        if isinstance(value, ModuleType):
            if sys.modules.get(value.__name__) is not value or value.__name__ == "__main__":
                raise NotCarried(f"has the module {value.__name__}, which cannot be imported. Put it in a .py file")
            return f"__import__('importlib').import_module({value.__name__!r})"
        if not callable(value) and id(value) not in self._names:
            return None
        if id(value) not in self._expressions:
            self._expressions[id(value)] = value, self._find_expression(value)
        return self._expressions[id(value)][1]

    def _find_expression(self, value: Any) -> str | None:
        if name := next(filter(self._definition, self._names.get(id(value), [])), None):
            return name
        is_wrapper = getattr_static(value, "__wrapped__", None) is not None
        if not ((is_wrapper or isinstance(value, type | FunctionType)) and is_from_a_cell(value)):
            return None
        outer, *inner = (name := getattr(value, "__qualname__", "a function")).split(".")
        if inner and self._definition(outer) and _follow(self.namespace[outer], inner) is value:
            return name
        if isinstance(value, FunctionType) and name == "<lambda>" and (piece := self.cells.lambda_of(value)):
            self._require_current(piece, value, set())
            return piece.source
        if "<locals>" in name or is_wrapper:
            raise NotCarried(f"holds {name} as another function has made or wrapped it. Do that inside your function")
        if self._definition(outer):
            raise NotCarried(f"was made with an earlier version of {outer}. Run its cell again")
        raise NotCarried(f"needs {name}, but no cell defines that as it is now. Run its cell again")

    def _item(self, name: str) -> Item | None:
        owner, dot, attribute = name.partition(".")
        if dot:
            holder = self.namespace[owner]
            item = self._value(name, vars(holder)[attribute])
            item.needs.at_once.append(owner)
            return item
        value = self.namespace.get(name, _MISSING)
        if name == "get_ipython":
            raise NotCarried("stands for a magic or a shell command, which only a kernel can run. Use plain Python")
        if value is _MISSING:  # a builtin, or else a rank will fare as the kernel would
            return Item(IMPORT, None, "from IPython.display import display") if name == "display" else None
        if value is self._of_ipython.get(name, _MISSING):
            if name in ("open", "exit", "quit"):  # its own versions of builtins
                return None
            if name in ("In", "Out") or name.startswith("_"):
                raise NotCarried("is the kernel's history. Give the value a name of its own")
        if piece := self._definition(name):
            item = Item(DEFINITION, value, without_secret_comments(piece.source), place=piece.place)
            item.needs = self._needs(piece.source)
            self._require_current(piece, value, set(self._set_later(name, value)))
        elif literal(value) is None and (imported := self._import(name, value)):
            item = imported
        else:
            return self._value(name, value)
        item.needs.names += [f"{name}.{each}" for each in self._set_later(name, value)]
        return item

    def _value(self, name: str, value: Any) -> Item:
        expressions: dict[str, None] = {}

        def refer(each: Any) -> str | None:
            if expression := self.expression_for(each):
                expressions[expression] = None
            return expression

        if expression := refer(value):
            return Item(DEFINITION, value, f"{name} = {expression}", self._needs(expression))
        survey = Survey(value, refer)
        references = "\n".join(expressions)
        return Item(VALUE, value, None, self._needs(references), survey, references)

    def _definition(self, name: str) -> Piece | None:
        if name not in self._definitions:
            self._definitions[name] = self.cells.definition(name, self.namespace.get(name))
        return self._definitions[name]

    def _require_current(self, piece: Piece, value: Any, set_later: set[str]) -> None:
        for base in filter(is_from_a_cell, value.__bases__ if isinstance(value, type) else ()):
            if self.namespace.get(base.__name__, base) is not base:
                raise NotCarried(f"derives from an earlier version of {base.__name__}. Run its cell again")
        if label := outdated_part(piece.node, value, self.namespace, set_later):
            raise NotCarried(f"has another value for {label} than its cell would give it now. Run its cell again")

    def _set_later(self, name: str, value: Any) -> list[str]:
        """As by `Config.lr = 0.1`, or by a decorator that adds a method to a class."""
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in sys.stdlib_module_names:
            return []
        held, named = getattr(value, "__dict__", {}), self.cells.set_attributes.get(name, set())
        added = {
            key
            for key, each in (held.items() if isinstance(value, type) else ())
            if isinstance(each, FunctionType) and is_from_a_cell(each) and "." not in each.__qualname__
        }
        return sorted(held.keys() & named | added)

    def _import(self, name: str, value: Any) -> Item | None:
        """The user's own statement, if it gives this value. After a reload, an older class or function counts too."""
        for piece in self.cells.imports_of(name):
            node = piece.node
            alias = next(each for each in node.names if name_given_by(each) == name)
            if isinstance(node, ast.Import):
                found = sys.modules.get(alias.name if alias.asname else name, _MISSING)
            else:
                found = _follow(sys.modules.get(node.module), [alias.name])
            if found is value or (_home(found) and _home(found) == _home(value)):
                source = ast.unparse(type(node)(**vars(node) | {"names": [alias]}))
                return Item(IMPORT, value, source, place=piece.place)
        return None

    def _needs(self, source: str) -> Needs:
        for first, *rest in dotted_names(source):
            module, imported = self.namespace.get(first), None
            for part in rest if isinstance(module, ModuleType) else ():
                if (inner := f"{imported or getattr(module, '__name__', '')}.{part}") not in sys.modules:
                    break
                imported = inner
            self.submodules |= {imported} if imported else set()
        return needs_of(source, self.flags)


def _follow(value: Any, attributes: list[str]) -> Any:
    with suppress(AttributeError):
        return reduce(getattr, attributes, value)
    return _MISSING


def _home(value: Any) -> tuple[str, str] | None:
    is_named = isinstance(value, type | FunctionType) and not hasattr(value, "__wrapped__")
    return (value.__module__, value.__qualname__) if is_named else None
