"""A structured config's classes: the record holds plain values and names each class, and a rank puts them together."""

from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

from omegaconf import MISSING, DictConfig, EnumNode, Node, OmegaConf, PathNode, flag_override
from omegaconf.errors import OmegaConfBaseException

from toolkit.config.clashes import CLASSES, with_own_values
from toolkit.config.files import read_defaults
from toolkit.config.keys import Config, split_entry
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.errors import ToolkitError


def class_name(node: Node) -> str | None:
    """`module:name` of the dataclass, `Enum` or `Path` that the node holds."""
    kind = OmegaConf.get_type(node) if isinstance(node, DictConfig) else type(node._value())
    if kind is None or not (issubclass(kind, Enum | Path) or (isinstance(node, DictConfig) and kind is not dict)):
        return None
    return "pathlib:Path" if issubclass(kind, Path) else f"{kind.__module__}:{kind.__qualname__}"


def as_hydra_gives(stored: Config, notify: Callable[[str], None]) -> DictConfig:
    """The config that the experiment sees. The entry's module must have been imported."""
    classes: dict[str, type] = {}
    for key, name in stored.get(CLASSES, []):
        module, _, inner = name.partition(":")
        try:
            module = split_entry(toolkit_keys(stored).entry)[1] if module == "__main__" else module
            classes[key] = attrgetter(inner)(import_module(module))
        except (ImportError, AttributeError):
            notify(
                f"{f'The value of {key!r}' if key else 'The config'} arrives as plain data, since the ranks cannot "
                f"import {inner} from {module}. Define that class at the top level of a module."
            )
    plain = with_own_values(stored)
    config: DictConfig = _Builder(classes).build(plain, ()) if classes else OmegaConf.create(plain)
    return config


class _Builder:
    def __init__(self, classes: dict[str, type]) -> None:
        self._classes, self._ours = classes, read_defaults()

    def build(self, value: Any, place: tuple[str, ...]) -> Any:
        kind = self._classes.get(".".join(place))
        if isinstance(value, list):
            return [self.build(item, (*place, str(index))) for index, item in enumerate(value)]
        if isinstance(value, dict):
            section = OmegaConf.create() if kind is None or issubclass(kind, Enum | Path) else DictConfig(kind)
            with flag_override(section, ["struct", "readonly"], [False, False]):
                for absent in section.keys() - value.keys():
                    del section[absent]
                for key, item in value.items():
                    self._put(section, item, (*place, key))
            return section
        if kind is None or not issubclass(kind, Enum | Path):
            return value
        node = EnumNode(kind, value) if issubclass(kind, Enum) else PathNode(value)
        return node if node._is_interpolation() else node._value()

    def _put(self, section: DictConfig, value: Any, place: tuple[str, ...]) -> None:
        key = place[-1]
        try:
            _assign(section, key, self.build(value, place))
        except OmegaConfBaseException as error:
            if place[0] not in self._ours:
                raise ToolkitError(
                    f"'{'.'.join(place)}' does not fit its type in the structured config: "
                    f"{str(error).splitlines()[0].rstrip('.')}. Give it a value of that type."
                ) from None
            # toolkit sets its own keys whatever their declared type, as with nproc=auto in an evaluation.
            if key in section.keys():  # noqa: SIM118 (`in` resolves)
                del section[key]
            section[key] = value


def _assign(section: DictConfig, key: str, value: Any) -> None:
    try:
        section[key] = value
    except OmegaConfBaseException:
        # A section that an override added has no class in the record. A merge gives it the declared one.
        section[key] = MISSING
        if is_dataclass(declared := cast(Node, section._get_node(key))._metadata.ref_type) and OmegaConf.is_dict(value):
            section[key] = OmegaConf.merge(declared, value)  # unlike merge_with, it fills a frozen one too
        else:
            section.merge_with({key: value})
