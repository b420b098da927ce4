"""toolkit's own files. A version number does not tell two checkouts apart, so a run records their hash."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from toolkit.record.provenance.source_files import TOOLKIT

_SUFFIXES = {".py", ".typed", ".jinja", ".css", ".js", ".yaml", ".json"}


def files_below(package: Path) -> dict[str, Path]:
    found = (path for path in sorted(package.rglob("[!.]*")) if path.suffix in _SUFFIXES)
    return {str(path.relative_to(package)): path for path in found}


def installed_files() -> dict[str, Path]:
    """By their names in an installed package. A checkout keeps cfgs/ beside it."""
    from toolkit.config.files import BUILT_IN  # it imports OmegaConf, which reading a run does not need

    return files_below(TOOLKIT) | {f"cfgs/{name}": path for name, path in files_below(BUILT_IN).items()}


def hash_of(files: Mapping[str, Path]) -> str:
    """Without the built-in experiments and configs, of which each run keeps its own copy."""
    digest = hashlib.sha256()
    for name in sorted(name for name in files if not name.startswith(("experiments/", "cfgs/"))):
        digest.update(name.encode() + hashlib.sha256(files[name].read_bytes()).digest())
    return digest.hexdigest()


@cache
def installed_hash() -> str:
    return hash_of(files_below(TOOLKIT))
