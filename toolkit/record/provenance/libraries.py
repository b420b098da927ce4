"""The one answer to whether code is the user's or a library's. It goes by how the code was installed.

`toolkit run` loads this file into interpreters that may lack toolkit, so it imports only the standard library.
"""

# Paths are plain text here: pathlib would take half a second over the thousands of modules that torch imports.
# ruff: noqa: PTH100, PTH111, PTH120, PTH123, PTH208

import contextlib
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from itertools import takewhile

_TOOLKIT = os.path.normpath(f"{__file__}/../../..")
# toolkit cannot start without these, so no project has a module of its own under such a name.
_REQUIRED = (
    *("torch", "torchgen", "functorch", "sympy", "mpmath", "numpy", "safetensors", "hydra", "omegaconf", "yaml"),
    *("antlr4", "pydantic", "pydantic_core", "jinja2", "pathspec", "PIL", "tensorboardX", "tqdm", "xxhash"),
)
# A project may hold its own, edited copy of one of these.
_OPTIONAL = ("deepspeed", "transformers", "tokenizers", "triton", "wandb")


def is_users(file: str, project: str) -> bool:
    """Whether the module at this path is the user's. A checkout that was installed to be edited is, wherever it lies.

    Callers that know the entry add its package, which is the user's even if it was installed.
    """
    if not file.startswith("/") or is_installed(file, project):
        return False
    if file.startswith(f"{project}/"):
        return True
    is_built = any(name in _built_in(folder) for folder, name in _steps_up(file) if _is_searched(folder))
    return not (is_built or f"{file}/".startswith(_other_peoples_code()))


def is_installed(path: str, project: str) -> bool:
    """Whether a version stands for this file or folder, so that the record neither copies nor hashes it."""
    if f"{path}/".startswith(f"{_TOOLKIT}/"):
        return not f"{path}/".startswith(f"{_TOOLKIT}/experiments/")
    # The project is the user's, whatever lies around it.
    steps = list(takewhile(lambda step: "/".join(step) != project, _steps_up(path)))
    # The environment comes first, since `installed_in` would read the list of files of every package in it.
    if not library_folders().isdisjoint(map("/".join, steps)):
        return True
    return any(_is_searched(folder) and name in installed_in(folder) for folder, name in steps)


def is_in_environment(path: str) -> bool:
    """Whether this lies among the interpreter's own packages, and not in a folder that was added to its path."""
    return any(f"{folder}/{name}" in _environment() for folder, name in _steps_up(path))


def installed_paths() -> list[str]:
    """The files and folders below which `is_installed` holds, as far as sys.path tells by now."""
    added = {os.path.abspath(each) for each in sys.path} - _environment()
    return [*library_folders(), *(f"{folder}/{name}" for folder in added for name in installed_in(folder))]


@cache
def installed_in(folder: str) -> frozenset[str]:
    """The names in a folder that an installer put there, as `pip install --target` does."""
    records = (_text_of(f"{folder}/{each}/RECORD") for each in _names_in(folder) if each.endswith(".dist-info"))
    names = {name for record in records for name in re.findall(r'^"?([^/,"\n]+)', record, re.MULTILINE)}
    return frozenset(names - {".", ".."})


@cache
def _built_in(folder: str) -> frozenset[str]:
    """The packages in a folder that a build left its metadata for, unless they were installed as editable."""
    names = set[str]()
    for each in _names_in(folder):
        if each.endswith((".egg-info", ".dist-info")) and not _is_editable(re.split(r"-|\.\w+-info$", each)[0]):
            names.update(_text_of(f"{folder}/{each}/top_level.txt").split())
    return frozenset(names | {f"{name}.py" for name in names})


def _is_editable(name: str) -> bool:
    from importlib import metadata  # slow to import, and seldom needed

    origins = (each.read_text("direct_url.json") or "" for each in metadata.distributions(name=name))
    links = (f"{folder}/{each}.egg-link" for folder in _environment() for each in (name, name.replace("_", "-")))
    return any(re.search(r'"editable":\s*true', origin) for origin in origins) or any(map(os.path.exists, links))


@cache
def _environment() -> frozenset[str]:
    folders = {sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")}
    folders |= {*site.getsitepackages(), site.getusersitepackages()}
    return frozenset(folders | set(map(os.path.realpath, folders)))


@cache
def library_folders() -> frozenset[str]:
    """Those of the interpreter, and of the packages that toolkit runs on, even if these were built from source."""
    return _environment() | set(_folders_of(_REQUIRED))


@cache
def _other_peoples_code() -> tuple[str, ...]:
    """Checkouts of the libraries that toolkit can use, and the code that the hubs download with a model."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hubs = (os.environ.get("HF_HOME") or f"{caches}/huggingface", os.environ.get("TORCH_HOME") or f"{caches}/torch")
    downloads = (f"{hubs[0]}/modules", f"{hubs[1]}/hub")
    return tuple(f"{os.path.abspath(os.path.expanduser(each))}/" for each in (*downloads, *_folders_of(_OPTIONAL)))


def _folders_of(packages: Iterable[str]) -> Iterable[str]:
    for name in packages:
        with contextlib.suppress(ImportError, ValueError):
            if (spec := find_spec(name)) and spec.origin and spec.submodule_search_locations:
                yield os.path.dirname(spec.origin)


def _is_searched(folder: str) -> bool:
    """Only folders that Python lists itself are looked into. Listing another would make it one of the run's inputs."""
    return folder in sys.path_importer_cache or folder in _absolute(tuple(sys.path))


@cache
def _absolute(folders: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(os.path.abspath, folders))


def _steps_up(path: str) -> Iterable[tuple[str, str]]:
    """Each folder above `path` from the innermost, with the name in it that leads there."""
    path = os.path.normpath(path)
    while path:
        path, _, name = path.rpartition("/")
        yield path, name


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _text_of(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
