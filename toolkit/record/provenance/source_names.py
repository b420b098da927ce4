"""Which config keys an experiment's code can read, judged from its text without running it."""

import ast
import json
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from toolkit.config.keys import Config, data_root
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.record.provenance.libraries import is_users
from toolkit.record.provenance.source import CELLS_MODULE
from toolkit.record.provenance.source_files import locate_entry, source_files, source_trees

_ANY_MODULE = {"import_module", "__import__", "iter_modules", "walk_packages", "run_path", "spec_from_file_location"}
_ANY_FUNCTION = {"getattr", "globals", "locals", "vars", "getmembers", "__dict__"}


def unread_keys(
    keys: Iterable[str], config: Config, project: Path, given_class: str, cells: bytes | None = None
) -> list[str]:
    """Those of `keys` that no code within the entry's reach names. Where that cannot be told, none.

    The fields of `given_class` only state the config, as the keys of a dict do. `cells` is the entry's module, if
    that was made of a notebook.
    """
    entry = toolkit_keys(config).entry
    module, base = (project / f"{CELLS_MODULE}.py", project) if cells else locate_entry(entry, project)
    data = project / root if (root := data_root(config)) else None
    roots = [project] if cells else [tree.base / tree.part for tree in source_trees(entry, project)]
    waiting = {path for root in roots for path in source_files(root, data) if path.suffix == ".py"}
    waiting |= set(module.parent.rglob("*.py")) if module.parent != base else {module}
    # A config may name a module or a function, as `_target_` does.
    named = set(re.findall(r"\w+", json.dumps(list(config.values())))) | {_module_name(module)}
    read: set[str] = set()
    searched = set(map(_module_name, waiting))
    parsed: set[Path] = set()
    functions: list[ast.FunctionDef] = []
    while True:
        named |= read
        files = {path for path in waiting if named & _ANY_MODULE or _module_name(path) in named}
        called = [each for each in functions if named & _ANY_FUNCTION or each.name in named]
        if not (files or called):
            return [key for key in keys if key not in read]
        waiting, parsed = waiting - files, parsed | files
        functions = [each for each in functions if each not in called]
        reached: list[ast.AST] = [*called]
        for path in files:
            try:
                body = ast.parse(cells if cells and path == module else path.read_bytes()).body
            except (OSError, SyntaxError, ValueError):
                continue
            uncalled = [node for node in body if isinstance(node, ast.FunctionDef) and not node.decorator_list]
            functions += uncalled
            reached += [node for node in body if node not in uncalled]
        read |= {name for node in reached for name in _names(node, given_class)}
        for name in _imported(reached) - searched:
            searched.add(name)
            beside = _files_beside_the_project(name, [project, module.parent])
            if beside is None and "sys" in read:  # the code may extend sys.path
                return []
            waiting |= (beside or set()) - parsed


def _module_name(path: Path) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem


def _names(node: ast.AST, given_class: str) -> Iterator[str]:
    """Attributes, texts, parameters and fields, but not what only states a setting or describes it."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case (
            ast.Expr(value=ast.Constant())
            | ast.Call(func=ast.Attribute(attr="add_argument"))
            | ast.Subscript(ctx=ast.Store(), slice=ast.Constant())
        ):
            return
        case ast.ClassDef(name=name) if name == given_class:
            children = [child for child in children if not isinstance(child, ast.AnnAssign)]
        case ast.Dict(keys=keys, values=values):
            children = [*values, *(key for key in keys if key and not isinstance(key, ast.Constant))]
        case ast.Attribute(attr=name, ctx=ast.Load()) | ast.Name(id=name) | ast.arg(arg=name):
            yield name
        case ast.Constant(value=str(text)) | ast.alias(name=text) | ast.ImportFrom(module=str(text)):
            yield from [text, *re.findall(r"\w+", text)]
    for child in children:
        yield from _names(child, given_class)


def _imported(reached: list[ast.AST]) -> set[str]:
    nodes = [node for each in reached for node in ast.walk(each)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names} - {"toolkit", *sys.stdlib_module_names}


def _files_beside_the_project(name: str, folders: list[Path]) -> set[Path] | None:
    """The user's own code that the copy lacks: ignored by git, or on PYTHONPATH. None if it is nowhere to be found."""
    places = [path for folder in folders for path in (folder / name, folder / f"{name}.py") if path.exists()]
    if not places:
        if (spec := find_spec(name)) is None:
            return None
        places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    own = [path for path in places if is_users(str(path), str(Path.cwd()))]
    return {file for path in own for file in ([path] if path.suffix == ".py" else path.rglob("*.py"))}
