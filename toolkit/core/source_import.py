"""Import the experiment from the record's copy of its source, under the project's own paths.

`__file__` stays in the project, so that code still finds the data files that lie beside it.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from toolkit.config.keys import split_entry
from toolkit.errors import ToolkitError, did_you_mean
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.libraries import is_installed, library_folders
from toolkit.record.provenance.originals import original
from toolkit.record.provenance.source_files import TOOLKIT


def import_from_copies(copies: dict[str, str], project: str, on_uncopied: Callable[[Path], object]) -> None:
    """`copies` maps folders to their copies. `on_uncopied` gets each module there that the copy lacks."""
    usual_hooks = list(sys.path_hooks)
    innermost_first = sorted(copies, key=len, reverse=True)

    def hook(entry: str) -> Any:
        live = Path(entry).absolute()
        base = next(filter(live.is_relative_to, innermost_first), None)
        if base is None or live.is_file():
            raise ImportError
        copy = Path(copies[base]) / live.relative_to(base)
        # toolkit itself is a library, even in its own checkout. Only its experiments are source.
        if is_installed(str(live), project) and (live.is_relative_to(TOOLKIT) or not copy.is_dir()):
            raise ImportError
        return _Finder(RunFolder(Path(copies[base]).parents[1]), live, copy, usual_hooks[-1], note_uncopied)

    def note_uncopied(module: Path) -> None:
        if not is_installed(str(module), project):
            on_uncopied(module)

    library_folders()  # finds the libraries now, since the hook cannot search for modules itself
    sys.path[:0] = [project]
    sys.path += [base for base in copies if base not in sys.path and Path(base) != TOOLKIT]
    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()


def load_entry(entry: str) -> Callable[..., Any]:
    script, module_name, name = split_entry(entry)
    if script is not None:
        sys.path.insert(0, str(Path(script).absolute().parent))
    module = import_module(module_name)
    function = getattr(module, name, None)
    if not callable(function):
        functions = [each for each, value in vars(module).items() if callable(value)]
        raise ToolkitError(
            f"entry={entry}, but {module.__file__} has no function '{name}'.{did_you_mean(name, functions)} "
            "It must define one that takes the run."
        )
    if getattr(function, "__globals__", {}).get("__name__") == "hydra.main":
        raise ToolkitError(
            f"entry={entry} is decorated with @hydra.main, so it takes a config, but an entry takes the run. "
            "Remove the decorator, name the argument run, and begin the function with: cfg = run.config"
        )
    return function  # type: ignore[no-any-return]


class _Finder:
    def __init__(
        self,
        folder: RunFolder,
        live: Path,
        copy: Path,
        usual: Callable[[str], Any],
        on_uncopied: Callable[[Path], object],
    ) -> None:
        self._folder, self._live, self._copy, self._on_uncopied = folder, live, copy, on_uncopied
        self._in_copy = FileFinder(str(copy), (SourceFileLoader, [".py"]))
        self._in_project = usual(str(live)) if live.is_dir() else None

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        copied = self._in_copy.find_spec(name)
        if copied is None or copied.origin is None:
            # A compiled extension, or a file that .gitignore kept out of the copy.
            uncopied: ModuleSpec | None = self._in_project and self._in_project.find_spec(name)
            if uncopied and uncopied.origin:
                self._on_uncopied(Path(uncopied.origin))
            if copied is None or uncopied:
                return uncopied
        spec = ModuleSpec(name, None)
        if copied.origin:
            spec.origin = str(self._live / Path(copied.origin).relative_to(self._copy))
            spec.loader, spec.has_location = _Loader(name, spec.origin, self._folder, Path(copied.origin)), True
        if copied.submodule_search_locations is not None:
            spec.submodule_search_locations = [str(self._live / name.rpartition(".")[2])]
        return spec

    def invalidate_caches(self) -> None:
        if self._in_project:
            self._in_project.invalidate_caches()

    def iter_modules(self, prefix: str = "") -> list[tuple[str, bool]]:
        """For pkgutil, which registries use to import every module of a package."""
        paths = sorted([*self._copy.glob("[!_]*.py"), *(each.parent for each in self._copy.glob("*/__init__.py"))])
        return [(prefix + path.stem, path.is_dir()) for path in paths]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, live: str, folder: RunFolder, copy: Path) -> None:
        super().__init__(name, live)
        self._folder, self._copy = folder, copy

    def get_code(self, fullname: str | None) -> CodeType:
        live = Path(self.path)
        source = original(self._folder, str(self._copy.relative_to(self._folder.source)), live)
        # Tracebacks quote lines from the file that they name, so name the working file only while it is the same.
        unedited = live.is_file() and live.read_bytes() == source
        name = str(live if unedited else self._copy)
        return compile(source, name, "exec", dont_inherit=True)
