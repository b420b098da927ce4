"""Values that a config leaves as `???`, for the program to fill in or never to read."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from functools import reduce
from operator import getitem
from typing import Any, cast

from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from toolkit.config.keys import Config
from toolkit.config.secrets.rules import texts
from toolkit.errors import ToolkitError, abbreviate

Place = tuple[Any, ...]


def has_missing(config: Config) -> bool:
    return any(text == MISSING for _, text in texts(config))


def filled_in(config: DictConfig, stored: Config) -> Config:
    """The resolved values that `config` has where `stored` has, or needs, a `???`. Any other change is refused.

    A changed value would make the record false, and would reach neither toolkit nor the keys that interpolate it.
    """
    if not has_missing(stored):
        return {}
    changes = list(_changes(stored, OmegaConf.to_container(config), (), deepcopy(config)))
    if keys := [".".join(map(str, place)) for place, was_missing in changes if not was_missing]:
        raise ToolkitError(
            f"The set-up changed {abbreviate(keys)} in run.config, but may only fill in a ???, since the record holds "
            "the other values. Write ??? there in the config, or change a copy: copy.deepcopy(run.config)."
        )
    filled: Config = {}
    for place, _ in changes:
        *outer, key = (str(plain_value(part)) for part in place)
        with suppress(OmegaConfBaseException):  # the experiment cannot read it either
            value = plain_value(without_missing(reduce(getitem, place, cast(Any, config))))
            reduce(lambda section, name: section.setdefault(name, {}), outer, filled)[key] = value
    return filled


def plain_value(value: Any) -> Any:
    """An `Enum` is known by its name, and a path by its text."""
    if isinstance(value, dict):
        return {plain_value(key): plain_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain_value, value))
    return value.name if isinstance(value, Enum) else os.fspath(value) if isinstance(value, os.PathLike) else value


def _changes(stored: Any, now: Any, place: Place, scratch: DictConfig | None) -> Iterator[tuple[Place, bool]]:
    """Each changed place, and whether it had no value. `scratch` is a copy of the config, to resolve `stored` in."""
    if isinstance(stored, dict) and isinstance(now, dict):
        for key, item in stored.items():
            yield from _changes(item, now.get(key, MISSING), (*place, key), scratch)
    elif isinstance(stored, list) and isinstance(now, list) and len(stored) == len(now):
        for index, item in enumerate(stored):
            yield from _changes(item, now[index], (*place, index), scratch)
    elif stored == now or repr(stored) == repr(now):  # NaN differs from itself; its spelling does not
        return
    # `OmegaConf.resolve` replaces an interpolation by its value, or by ??? if it needs one.
    elif scratch is not None and isinstance(stored, str) and "${" in stored:
        yield from _changes(_value_at(place, stored, scratch), now, place, None)
    elif scratch is not None or now != MISSING:
        yield place, stored == MISSING


def _value_at(place: Place, interpolation: str, scratch: DictConfig) -> Any:
    section = reduce(getitem, place[:-1], cast(Any, scratch))
    with read_write(section):
        section[place[-1]] = interpolation
    try:
        return without_missing(section[place[-1]])
    except OmegaConfBaseException as error:
        return MISSING if missing_key(error) else interpolation


def missing_key(error: BaseException) -> str | None:
    """The key whose `???` caused `error`. Within an interpolation or a resolver, only the message tells."""
    found = re.search(r"Missing mandatory value: (.+)", str(error))
    return found[1] if found and isinstance(error, OmegaConfBaseException) else None


def without_missing(value: Any) -> Any:
    """Resolved, plain data. A key is left out if it is `???`, interpolates one, or holds a list with one."""
    if isinstance(value, ListConfig):
        return [without_missing(value[index]) for index in range(len(value))]
    if not isinstance(value, DictConfig):
        return value
    present = {}
    for key in value:
        try:
            present[key] = without_missing(value[key])
        except OmegaConfBaseException as error:
            if not missing_key(error):
                raise
    return present
