"""A DeepSpeed config that is read and edited by dotted key, and remembers each edit."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from toolkit.config.files import BUILT_IN, config_names, read_config
from toolkit.config.keys import Config
from toolkit.config.paths import typed_path
from toolkit.config.resolving import Resolver, as_written
from toolkit.errors import ToolkitError, did_you_mean

AUTO = "auto"
PRESETS = BUILT_IN / "deepspeed"


def read_deepspeed_config(source: Mapping[str, Any] | str | Path) -> Config:
    """A plain copy of a dict, of a JSON file, or of a preset from cfgs/deepspeed."""
    if isinstance(source, str | Path):
        folders = [Path("cfgs", "deepspeed"), PRESETS]
        candidates = [typed_path(str(source)), *(folder / f"{source}.json" for folder in folders)]
        path = next(filter(Path.is_file, candidates), None)
        if path is None:
            presets = config_names(folders)
            raise ToolkitError(
                f"The DeepSpeed config '{source}' does not exist.{did_you_mean(str(source), presets)} "
                f"Give the path of a JSON file, or a preset: {', '.join(presets)}."
            )
        source = read_config(path)[0]
    if isinstance(source, DictConfig):
        resolver = Resolver(source, "the DeepSpeed config")
        source = {key: resolver.resolve(key, {}) for key in as_written(source)}
    if not isinstance(source, Mapping):
        raise ToolkitError(f"A DeepSpeed config is a dict or the path of a JSON file, not {type(source).__name__}.")
    return copy.deepcopy(dict(source))


class Document:
    def __init__(self, content: Config) -> None:
        self.content = content
        self.changes: list[str] = []

    def get(self, key: str) -> Any:
        """None where the key is absent."""
        section, name = self._section(key, create=False)
        return section.get(name)

    def stated(self, key: str) -> Any:
        """The value that the author chose: None where the key is absent or "auto"."""
        return None if self.get(key) == AUTO else self.get(key)

    def set(self, key: str, value: Any, reason: str) -> None:
        section, name = self._section(key, create=True)
        if name not in section or section[name] != value:
            self.changes.append(f"{key}: {_spell(section, name)} -> {json.dumps(value)} ({reason})")
            section[name] = value

    def remove(self, key: str, reason: str) -> None:
        section, name = (self.content, key) if key in self.content else self._section(key, create=False)
        if name in section:
            self.changes.append(f"{key}: removed ({reason})")
            del section[name]

    def settle(self, key: str, value: Any, source: str) -> None:
        """Give `key` the `value` that follows from `source`. The author may have stated that value, but no other."""
        if self.stated(key) not in (None, value):
            raise conflict(key, self.stated(key), source)
        self.set(key, value, f"from {source}")

    def _section(self, key: str, create: bool) -> tuple[Config, str]:
        *parents, name = key.split(".")
        section = self.content
        for parent in parents:
            if section.get(parent) is None and create:
                section[parent] = {}
            section = {} if section.get(parent) is None else section[parent]
            if not isinstance(section, dict):
                raise ToolkitError(
                    f"'{parent}' in the DeepSpeed config is {json.dumps(section)}, but must be a section."
                )
        return section, name


def conflict(key: str, value: Any, source: str) -> ToolkitError:
    return ToolkitError(
        f"The DeepSpeed config has {key}={json.dumps(value)}, which conflicts with {source}. "
        f'Change one of them, or set {key} to "auto".'
    )


def _spell(section: Config, name: str) -> str:
    return json.dumps(section[name]) if name in section else "unset"
