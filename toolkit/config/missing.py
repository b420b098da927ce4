"""Values that a config leaves as `???`, for the program to fill in or never to read."""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from toolkit.config.keys import Config
from toolkit.config.secrets.rules import Place, texts
from toolkit.errors import ToolkitError, abbreviate


def has_missing(config: Config) -> bool:
    return any(text == MISSING for _, text in texts(config))


def require_only_filled(config: DictConfig, stored: Config) -> None:
    """A changed value would make the record false, and would reach neither toolkit nor the keys that interpolate it."""
    if has_missing(stored) and (keys := list(_overwritten(stored, OmegaConf.to_container(config), ()))):
        raise ToolkitError(
            f"The set-up changed {abbreviate(keys)} in run.config, but may only fill in a ???, since the record holds "
            "the other values. Write ??? there in the config, or change a copy: copy.deepcopy(run.config)."
        )


def _overwritten(stored: Any, now: Any, place: Place) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(now, dict):
        for key, item in stored.items():
            yield from _overwritten(item, now.get(key, MISSING), (*place, key))
    elif isinstance(stored, list) and isinstance(now, list) and len(stored) == len(now):
        for index, item in enumerate(stored):
            yield from _overwritten(item, now[index], (*place, str(index)))
    # `OmegaConf.resolve` replaces an interpolation. NaN differs from itself; its spelling does not.
    elif (
        stored not in (MISSING, now) and repr(stored) != repr(now) and not (isinstance(stored, str) and "${" in stored)
    ):
        yield ".".join(place)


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
