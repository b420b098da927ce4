"""Which files count as an experiment's source: code and config files, never what a run writes beside them."""

import os
import re
import sys
from collections import Counter
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

import toolkit.errors
from toolkit.config.keys import split_entry
from toolkit.errors import ToolkitError, did_you_mean
from toolkit.record.folder import is_run_folder
from toolkit.record.provenance import libraries
from toolkit.system.cpython import search_path

TOOLKIT = Path(toolkit.errors.__file__).parent
CODE = {".py", ".pyx", ".pyi", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
CONFIG = {".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin", ".jinja", ".lock"}
_BUILD_FILE = re.compile(r"Makefile|Dockerfile.*|(requirements|constraints).*\.txt")
_CREDENTIALS = re.compile(r"secret|credential|service.?account|(^|[_.-])(token|api.?keys?)\.", re.IGNORECASE)
# Only at the top of a project: deeper down, these are ordinary package names.
_OUTPUTS = {"build", "dist", "lightning_logs", "mlruns", "multirun", "outputs", "wandb"}
# More of one suffix are data.
_MOST_CONFIG_FILES = 500
_PROJECT_MARKS = (".git", "pyproject.toml", "cfgs")


@dataclass(frozen=True)
class Tree:
    """The folder or module `part` below `base`, which is on the import path. `name` is its folder in the copy."""

    name: str
    base: Path
    part: str = ""


def source_trees(entry: str, project: Path) -> list[Tree]:
    """The project, and the entry's own package where that lies elsewhere and is not an installed library."""
    module, base = locate_entry(entry, project)
    is_installed = libraries.is_installed(str(module), str(project)) or libraries.is_in_environment(str(module))
    if module.is_relative_to(project) and not is_installed:
        return [Tree("project", project)]
    # A built-in experiment may be started anywhere, and a home folder's files are no part of it.
    trees = [Tree("project", project)] if any((project / mark).exists() for mark in _PROJECT_MARKS) else []
    if module.is_relative_to(TOOLKIT):
        return [*trees, Tree("package", TOOLKIT, "experiments")]
    top = module.relative_to(base).parts
    if libraries.is_in_environment(str(module)):
        return trees
    # A lone module brings its neighbours along, unless an installer put it among other packages.
    is_alone = len(top) == 1 and top[0] not in libraries.installed_in(str(base))
    return [*trees, Tree("package", base, "" if is_alone else top[0])]


def locate_entry(entry: str, project: Path) -> tuple[Path, Path]:
    """The file of the entry's module, and the folder that it is imported from. Runs none of its code."""
    script, module_name, _ = split_entry(entry)
    if script is not None:
        if not (project / script).is_file():
            raise ToolkitError(f"entry={entry}, but {project / script} does not exist. Check the path.")
        return project / script, (project / script).parent
    names = module_name.split(".")
    search = [str(TOOLKIT.parent)] if names[0] == "toolkit" else [str(project), *sys.path]
    origin = None
    for depth, name in enumerate(names):
        finders: list[Any] = [PathFinder] if depth else [PathFinder, *sys.meta_path]
        spec = next(filter(None, (finder.find_spec(name, search) for finder in finders)), None)
        if spec is None:
            nearby = [path.stem for path in Path(search[0]).glob("*.py")] if search else []
            raise ToolkitError(
                f"entry={entry} needs the module '{'.'.join(names[: depth + 1])}', which is neither in {project} "
                f"nor installed.{did_you_mean(name, nearby)} Run toolkit from the folder that holds your code."
            )
        origin, search = spec.origin, search_path(spec.submodule_search_locations or [])
    if origin is None or not Path(origin).is_file():
        raise ToolkitError(f"entry={entry} must name a function in a Python file, such as my_module.main.")
    module = Path(origin).absolute()
    return module, module.parents[len(names) - (module.name != "__init__.py")]


def source_files(root: Path, data: Path | None) -> list[Path]:
    """Tracked or not, but not what .gitignore files exclude, and nothing from the data folder."""
    return [root] if root.is_file() else _walk(root, [], {data.resolve()} if data else set(), top=True)


def _walk(folder: Path, ignores: list[tuple[Path, GitIgnoreSpec]], seen: set[Path], top: bool) -> list[Path]:
    seen.add(folder.resolve())
    if (folder / ".gitignore").is_file():
        lines = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="replace").splitlines()
        ignores = [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))), *ignores]
    with os.scandir(folder) as listing:
        entries = sorted((entry for entry in listing if not entry.name.startswith(".")), key=lambda each: each.name)
    installed, found, own = libraries.installed_in(str(folder)), list[Path](), list[Path]()
    for entry in entries:
        if entry.name in installed or entry.path in libraries.library_folders():
            continue
        if entry.is_dir():
            path = Path(entry.path)
            excluded = is_installed(path) or _ignored(path, "/", ignores) or not os.access(path, os.R_OK)
            is_package = not excluded and any(path.glob("*.py"))
            # A linked folder without code is nearly always data or scratch space.
            excluded = excluded or (not is_package and (entry.is_symlink() or (top and entry.name in _OUTPUTS)))
            if not (excluded or path.resolve() in seen or is_run_folder(path)):
                found += _walk(path, ignores, seen, top=False)
        elif _is_source(entry.name) and entry.is_file() and not _ignored(path := Path(entry.path), "", ignores):
            own.append(path)
            found.append(path)
    data = _data_among(own, CONFIG)
    if not (top or any(each.suffix in CODE for each in found)):  # a large tree of YAML files may well be Hydra's
        data |= _data_among(found, {".json"})
    return [each for each in found if each not in data]


def _data_among(files: list[Path], suffixes: set[str]) -> set[Path]:
    """Such as a label for each sample."""
    many = {suffix for suffix, count in Counter(each.suffix for each in files).items() if count > _MOST_CONFIG_FILES}
    return {each for each in files if each.suffix in suffixes and each.suffix in many} if many else set()


def _is_pattern(line: str) -> bool:
    """git passes over one that it cannot read, such as a Windows path that ends in a backslash."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _is_source(name: str) -> bool:
    suffix = name[name.rfind(".") :]
    return suffix in CODE or (suffix in CONFIG and not _CREDENTIALS.search(name)) or bool(_BUILD_FILE.fullmatch(name))


def is_installed(folder: Path) -> bool:
    """Whether tools made all that is in this folder."""
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110
    return is_environment or folder.name in ("__pycache__", "node_modules")


def _ignored(path: Path, slash: str, ignores: list[tuple[Path, GitIgnoreSpec]]) -> bool:
    verdicts = (spec.check_file(f"{path.relative_to(base)}{slash}").include for base, spec in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)
