"""The host's folders that a run needs in its container. Each keeps its path, so that the config means the same."""

import os
from dataclasses import dataclass
from pathlib import Path

from toolkit.config.compose import Experiment
from toolkit.config.keys import Config, data_root
from toolkit.config.paths import names_a_store, typed_place, with_home
from toolkit.config.secrets.rules import texts
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.errors import ToolkitError
from toolkit.record.find import RUNS

# The host's must not hide the image's.
_SYSTEM_TREES = tuple(
    Path("/", name) for name in ("bin", "cache", "dev", "etc", "lib", "opt/toolkit", "opt/venv", "proc", "sbin", "sys")
)
_SYSTEM_FOLDERS = tuple(Path("/", name) for name in ("", "opt", "run", "tmp", "usr", "usr/bin", "usr/lib", "usr/local"))


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    read_only: bool


def mounts_for(experiment: Experiment, project: Path) -> list[Mount]:
    """The project and the run's folder can be written. Data, and whatever else the config names, can only be read."""
    if _is_system(project):
        raise ToolkitError(f"{project} cannot be mounted over the image's own. Run toolkit in your project's folder.")
    config = experiment.config
    named = [*map(str, experiment.files.values()), *(text for _, text in texts(config))]
    named_mounts = (_mount(text, project, read_only=True) for text in named if _exists(text, project))
    mounts = [each for each in named_mounts if not each.target.is_relative_to(project) and not _is_system(each.target)]
    if (root := data_root(config)) and _exists(root, project):
        mounts.append(_mount(root, project, read_only=True))
    elif root and not _mount(root, project, read_only=True).target.is_relative_to(project):
        raise ToolkitError(f"data.root={root} does not exist, so it cannot be mounted. Check the path.")
    if uses_a_store(config):
        mounts += [_mount(each, project, read_only=True) for each in _credential_files() if _exists(each, project)]
    run_dir = typed_place(toolkit_keys(config).run_dir or str(RUNS))
    runs = _mount(str(run_dir if isinstance(run_dir, Path) else RUNS), project, read_only=False)
    if not runs.target.is_relative_to(project) or any(runs.target.is_relative_to(each.target) for each in mounts):
        runs.source.mkdir(parents=True, exist_ok=True)
        mounts.append(runs)
    mounts.append(Mount(project, project, read_only=False))
    return list({each.target: each for each in mounts}.values())


def uses_a_store(config: Config) -> bool:
    return any(names_a_store(text) for _, text in texts(config))


def _credential_files() -> list[str]:
    named = (
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "GOOGLE_APPLICATION_CREDENTIALS",
    )
    return [
        "~/.aws",
        "~/.config/gcloud/application_default_credentials.json",
        *filter(None, map(os.environ.get, named)),
    ]


def _mount(text: str, project: Path, read_only: bool) -> Mount:
    path = project / with_home(text)
    return Mount(path.resolve(), _as_seen_inside(path, project), read_only)


def _as_seen_inside(path: Path, project: Path) -> Path:
    """Where the container will look. It sees the project's symbolic links, and none of the host's others."""
    seen = Path("/")
    for part in path.parts[1:]:
        seen = seen.parent if part == ".." else seen / part
        if seen.is_relative_to(project) and seen.is_symlink():
            seen = _as_seen_inside(seen.parent / seen.readlink(), project)
    return seen


def _exists(text: str, project: Path) -> bool:
    # Most texts are no paths at all. os.path takes any text, where Path raises.
    return bool(text) and "\0" not in text and os.path.exists(project / os.path.expanduser(text))  # noqa: PTH110, PTH111


def _is_system(path: Path) -> bool:
    return path in _SYSTEM_FOLDERS or any(path.is_relative_to(tree) for tree in _SYSTEM_TREES)
