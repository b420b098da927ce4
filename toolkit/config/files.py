"""Show Hydra our config folders: the user's before the built-in one, in any form that users save."""

import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from toolkit.errors import ToolkitError

BUILT_IN = Path(str(resources.files("toolkit.cfgs")))
DEFAULTS = "toolkit_defaults"
SUFFIXES = (".yaml", ".yml", ".json")
# The name under which Hydra asks for the experiment's own file, wherever that lies.
PRIMARY = "experiment_file"


def find_config(name: str, folders: list[Path]) -> Path | None:
    """The file that `name` means, from the first folder that has one."""
    stem = name.removesuffix(Path(name).suffix) if name.endswith(SUFFIXES) else name
    for folder in folders:
        found = [path for suffix in SUFFIXES if (path := folder / (stem + suffix)).is_file()]
        if len(found) > 1:
            raise ToolkitError(f"'{stem}' could mean {found[0]} or {found[1]}. Rename or remove one of them.")
        if found:
            return found[0]
    return None


def config_names(folders: list[Path], group: str = "") -> list[str]:
    files = (path for folder in folders for path in (folder / group).glob("*") if path.suffix in SUFFIXES)
    return sorted({path.stem for path in files} - {DEFAULTS})


def read_config(path: Path) -> tuple[DictConfig, str]:
    """A YAML or JSON file's content, and its text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        content = OmegaConf.create(
            json.loads(text, object_pairs_hook=_unique) if path.suffix.lower() == ".json" else text
        )
    except UnicodeDecodeError:
        raise ToolkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, YAMLError, OmegaConfBaseException) as error:
        advice = "Indent with spaces, not tabs." if "\\t" in str(error) else "Mend the file and try again."
        raise ToolkitError(f"{path} cannot be read: {_problem(error)}. {advice}") from None
    except AssertionError:  # OmegaConf's answer to a file that holds a lone number
        content = None
    if not isinstance(content, DictConfig):
        raise ToolkitError(f"{path} must hold 'key: value' pairs at its top level.")
    return content, text


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"found duplicate key {key}")
        content[key] = value
    return content


def _problem(error: Exception) -> str:
    # YAML's own message quotes the line, which may hold a secret.
    mark = getattr(error, "problem_mark", None)
    return f"{getattr(error, 'problem', '')} (line {mark.line + 1})" if mark else str(error).splitlines()[0]


class ConfigFolders(ConfigSource):
    """Hydra's own file source misses .yml and .json, and loses a `# @package` line behind a BOM."""

    def __init__(self, primary: Path, folders: list[Path]) -> None:
        super().__init__(provider="toolkit", path="toolkit://" + ", ".join(map(str, folders)))
        self._primary = primary
        self._folders = folders
        self.used: dict[str, Path] = {}

    def __deepcopy__(self, memo: object) -> "ConfigFolders":
        return self  # Hydra works on a copy of its sources, and we need to know what it read

    @staticmethod
    def scheme() -> str:
        return "toolkit"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any((folder / config_path).is_dir() for folder in self._folders)

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return config_names(self._folders, config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        assert path is not None
        content, text = read_config(path)
        header = self._get_header_dict(text)
        if config_path == PRIMARY:
            content["defaults"] = [*_after_our_defaults(content, path)]
            header["package"] = "_global_"
        self.used[path.name if config_path == PRIMARY else str(Path(config_path).with_name(path.name))] = path
        return ConfigResult(provider=self.provider, path=self.full_path(), config=content, header=header)

    def _find(self, config_path: str) -> Path | None:
        return self._primary if config_path == PRIMARY else find_config(config_path, self._folders)


class Repository(ConfigRepository):
    """Keeps our folders first, also when `hydra.searchpath` rebuilds the list of sources."""

    def __init__(self, folders: ConfigFolders, search_path: ConfigSearchPath) -> None:
        self._folders = folders
        super().__init__(search_path)

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources.insert(0, self._folders)


def _after_our_defaults(content: DictConfig, path: Path) -> Iterator[Any]:
    """The file's defaults list behind our keys, so that none of those needs Hydra's `+`."""
    listed = OmegaConf.to_container(content).get("defaults") or []  # type: ignore[union-attr]
    if not isinstance(listed, list) or not all(listed):
        raise ToolkitError(f"'defaults' in {path} must list configs: Hydra reserves the key. Mend or rename it.")
    overrides = [item for item in listed if isinstance(item, dict) and str(next(iter(item))).startswith("override ")]
    yield DEFAULTS
    yield from (item for item in listed if item not in overrides)
    if "_self_" not in listed:
        yield "_self_"
    yield from overrides
