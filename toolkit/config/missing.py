"""Values that a config leaves as `???`, for the program to fill in or never to read."""

import re
from typing import Any

from omegaconf import MISSING, DictConfig, ListConfig
from omegaconf.errors import OmegaConfBaseException

from toolkit.config.keys import Config
from toolkit.config.secrets.rules import texts


def has_missing(config: Config) -> bool:
    return any(text == MISSING for _, text in texts(config))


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
