"""What cells have done to a library's own state. No variable holds that, so the ranks do not get it."""

import ast
import sys
from collections.abc import Iterator
from inspect import isroutine
from types import ModuleType
from typing import Any

from toolkit.errors import abbreviate
from toolkit.notebook.cells import Cells

# These only show something, or the ranks get what they change.
_HARMLESS_PACKAGES = {
    *("toolkit", "IPython", "matplotlib", "seaborn", "plotly", "pprint", "rich", "tqdm", "logging", "warnings"),
    *("sys", "os", "importlib", "gc", "time"),
}


def settings_of_torch() -> list[str]:
    """Statements for what the copied tensors and models were made under."""
    torch = sys.modules.get("torch")
    if torch is None or (dtype := torch.get_default_dtype()) == torch.float32:
        return []
    return [f"__import__('torch').set_default_dtype(__import__('torch').{str(dtype).removeprefix('torch.')})"]


def notices_of_effects(cells: Cells, namespace: dict[str, Any]) -> list[str]:
    """They leave out the arguments, which may be secrets. To repeat the calls could delete or send something."""
    found = dict.fromkeys(each for node in cells.nodes() for each in _effects_of(node, namespace))
    notice = (
        f"The ranks do not repeat these statements of the cells: {abbreviate(found, 20)}. Move any that the training "
        "depends on into your function. The run's random numbers follow the seed in its config."
    )
    return [notice] if found else []


def _effects_of(node: ast.AST, namespace: dict[str, Any]) -> Iterator[str]:
    match node:
        case ast.Expr(ast.Call(func=callee)) | ast.Assign([ast.Name("_")], ast.Call(func=callee)):
            if (name := _name_in_code(callee, namespace)) and not name.endswith("set_default_dtype"):
                yield f"{name}(...)"
        # An attribute that is set on a variable itself is copied.
        case ast.Attribute(value=ast.Attribute(), ctx=ast.Store()):
            if name := _name_in_code(node, namespace):
                yield f"{name} = ..."


def _name_in_code(node: ast.AST, namespace: dict[str, Any]) -> str | None:
    """A dotted name that begins at a module, a function or a class. Any other value is copied as it is now."""
    first = node
    while isinstance(first, ast.Attribute):
        first = first.value
    value = namespace.get(first.id) if isinstance(first, ast.Name) else None
    if not (isinstance(value, ModuleType | type) or isroutine(value)):
        return None
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return None if home.partition(".")[0] in _HARMLESS_PACKAGES else ast.unparse(node)
