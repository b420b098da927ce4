"""The packages that a run used, at the versions that it had."""

import re
from importlib import metadata

from toolkit.archive.index import Requirements
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.machine import local_packages, package_name, packages
from toolkit.record.provenance.schema import read_provenance

# As in pyproject.toml. A rerun cannot start without them.
OWN_NEEDS = (
    *("hydra-core", "jinja2", "mpmath", "numpy", "omegaconf", "pathspec", "pillow", "pydantic", "safetensors"),
    *("tensorboardx", "torch", "tqdm", "xxhash"),
)
# The package of that name on an index is not ours.
_NEVER = {"toolkit", "pip"}
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)


def requirements_of(folder: RunFolder) -> Requirements:
    """What it imported, what toolkit needs, and what those depend on. Today's metadata say which package is which."""
    provenance, installed = read_provenance(folder), packages()
    recorded, owners = _recorded(folder, provenance["packages"]), metadata.packages_distributions()
    imported = {package_name(owner) for module in _modules(folder) for owner in owners.get(module, [module])}
    # Nothing tells which modules a package had that is gone from here, so it counts as used.
    waiting = {*OWN_NEEDS, *(imported & recorded.keys()), *(recorded.keys() - installed.keys())}
    waiting |= {name for name in recorded if name.startswith("nvidia-") and provenance["versions"]["cuda"]}
    versions, used = installed | recorded, set[str]()
    while waiting := (waiting & versions.keys()) - used - _NEVER:
        used |= waiting
        waiting = {each for name in waiting & installed.keys() for each in _dependencies(name)}
    # Where the record does not say, a package that is gone may well have been a private one.
    unknown = {name for name in used - installed.keys() if not name.startswith("nvidia-")}
    local = used.intersection(provenance.get("local_packages", {*local_packages(), *unknown})) - {*OWN_NEEDS}
    return Requirements(
        packages={name: versions[name] for name in sorted(used - local)},
        local={name: versions[name] for name in sorted(local)},
    )


def as_text(requirements: Requirements, python: str) -> str:
    """For pip. A build's label, as in 2.13.0+cpu, goes into a comment, since the public index has no such builds."""
    lines = [f"# The run had Python {python}."]
    for name, version in requirements.packages.items():
        public, plus, _ = version.partition("+")
        lines.append(f"{name}=={public}" + f"  # the run had the build {version}" * bool(plus))
    lines += [f"# {name} {version} came from a folder or a repository." for name, version in requirements.local.items()]
    return "\n".join(lines) + "\n"


def _modules(folder: RunFolder) -> set[str]:
    """A script, and a run that did not finish, have no list of their imports. Their source stands in for it."""
    if folder.imports.exists():
        return set(read_json(folder.imports))
    texts = (path.read_text(errors="replace") for path in folder.source.rglob("*.py"))
    lists = (one or several for text in texts for one, several in _IMPORT.findall(text))
    return {name for each in lists for name in re.findall(r"(?:^|,)\s*(\w+)", each)}


def _recorded(folder: RunFolder, of_toolkit: dict[str, str]) -> dict[str, str]:
    """A script may have run in another environment than toolkit did."""
    noted = read_json(folder.script_notes).get("versions", []) if folder.script_notes.exists() else []
    own = {name: version for name, _, version in (each.partition(" ") for each in noted) if name in OWN_NEEDS}
    # torch names its build even where its package does not.
    return of_toolkit | {name: each for name, each in own.items() if each.partition("+")[0] != of_toolkit.get(name)}


def _dependencies(name: str) -> set[str]:
    needed = (each for each in metadata.requires(name) or [] if not re.search(r"\bextra *==", each))
    return {package_name(re.split(r"[^\w.-]", each, maxsplit=1)[0]) for each in needed}
