"""Show Hydra our config folders: the user's before the built-in one."""

import posixpath
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from toolkit.config.files import BUILT_IN, DEFAULTS, config_names, find_config, read_config, read_defaults
from toolkit.config.toolkit_keys import left_to_the_experiment
from toolkit.errors import ToolkitError

# The name under which Hydra asks for the experiment's own file, wherever that lies.
PRIMARY = "experiment_file"
HYDRAS_OWN = "hydra/config"


class ConfigFolders(ConfigSource):
    """Hydra's own file source misses .yml and .json, and loses a `# @package` line behind a BOM."""

    def __init__(self, primary: Path, folders: list[Path], format_version: int | None = None) -> None:
        super().__init__(provider="toolkit", path="toolkit://" + ", ".join(map(str, folders)))
        self.primary, self.folders = primary, list(folders)
        self._not_ours = left_to_the_experiment(format_version)
        self.defaults = {key: value for key, value in read_defaults().items() if key not in self._not_ours}
        self.used: dict[str, Path] = {}
        # What the defaults lists chose for Hydra itself, such as `hydra/launcher`. These need not be installed.
        self.hydra_choices: dict[str, Any] = {}
        # Built-in groups whose names the user's config has as plain keys.
        self.shadowed: set[str] = set()

    def __deepcopy__(self, memo: object) -> "ConfigFolders":
        return self  # Hydra works on a copy of its sources, and we need to know what it read

    @staticmethod
    def scheme() -> str:
        return "toolkit"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path not in self.shadowed and any((folder / config_path).is_dir() for folder in self.folders)

    def lacks_built_in_option(self, group: str, option: object) -> bool:
        is_built_in = [each for each in self.folders if (each / group).is_dir()] == [BUILT_IN]
        return is_built_in and self.is_group(group) and not self.is_config(f"{group}/{option}")

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        assert path is not None
        content, text = read_config(path)
        for key in self._not_ours if config_path == DEFAULTS else ():
            content.pop(key, None)
        header = self._get_header_dict(text)
        listed = OmegaConf.to_container(OmegaConf.masked_copy(content, "defaults")).get("defaults") or []  # type: ignore[union-attr]
        if not isinstance(listed, list) or not all(listed):
            raise ToolkitError(f"'defaults' in {path} must list configs: Hydra reserves the key. Mend or rename it.")
        kept = [item for item in listed if not self._note_hydra_choice(item, posixpath.dirname(config_path))]
        if config_path == PRIMARY:
            kept, header["package"] = [*_after_our_defaults(kept)], "_global_"
        if kept != listed:
            content["defaults"] = kept
        self.used[path.name if config_path == PRIMARY else str(Path(config_path).with_name(path.name))] = path
        return ConfigResult(provider=self.provider, path=self.full_path(), config=content, header=header)

    def _note_hydra_choice(self, item: Any, group: str) -> bool:
        if not isinstance(item, dict) or len(item) != 1:
            return False
        ((key, choice),) = item.items()
        chosen = posixpath.join(group, str(key).rpartition(" ")[2].partition("@")[0]).lstrip("/")
        if chosen.startswith("hydra/"):
            self.hydra_choices.setdefault(chosen, choice)
        return chosen.startswith("hydra/")

    def _find(self, config_path: str) -> Path | None:
        return self.primary if config_path == PRIMARY else find_config(config_path, self.folders)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return config_names(self.folders, config_path)


class Repository(ConfigRepository):
    """Keeps our folders first, and adds those of `hydra.searchpath` to them."""

    def __init__(self, folders: ConfigFolders, search_path: ConfigSearchPath) -> None:
        self._folders = folders
        super().__init__(search_path)

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        added = [each for each in self.sources if each.provider.startswith("hydra.searchpath")]
        self.sources = [self._folders, *(each for each in self.sources if each not in added)]
        for source in added:
            found = [Path(source.path)] if source.scheme() == "file" else _package_folders(source.path)
            self._folders.folders[-1:-1] = [each for each in found if each not in self._folders.folders]

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path == HYDRAS_OWN:  # it would load Hydra's launcher and logging, of which we use none
            return ConfigResult("hydra", "", OmegaConf.create(), {"package": None}, defaults_list=[])
        return super().load_config(config_path)


def _package_folders(package: str) -> list[Path]:
    """Found without an import, which could run the user's code."""
    top, *rest = package.replace("/", ".").split(".")
    spec = PathFinder.find_spec(top)
    return [Path(base, *rest) for base in (top, *((spec and spec.submodule_search_locations) or []))]


def _after_our_defaults(listed: list[Any]) -> Iterator[Any]:
    """The file's defaults list behind our keys, so that none of those needs Hydra's `+`."""
    overrides = [item for item in listed if isinstance(item, dict) and str(next(iter(item))).startswith("override ")]
    yield DEFAULTS
    yield from (item for item in listed if item not in overrides)
    if "_self_" not in listed:
        yield "_self_"
    yield from overrides
