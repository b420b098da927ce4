"""Typed, checked access to an experiment's own config keys."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from toolkit import ToolkitError

_ABSENT = object()


class ConfigReader:
    """Each method takes a dotted key, and refuses a value of the wrong kind by name."""

    def __init__(self, config: DictConfig) -> None:
        self._config = config

    def whole(self, key: str, least: int = 1, most: float = math.inf) -> int:
        def holds(value: Any) -> bool:
            return _is_number(value) and least <= value <= most and value == int(value)

        span = f"from {least} up" if math.isinf(most) else f"from {least} to {most}"
        return int(self._checked(key, f"a whole number {span}", holds))

    def positive(self, key: str) -> float:
        return float(self._checked(key, "a number above 0", lambda value: _is_number(value) and value > 0))

    def number(self, key: str, least: float = 0, most: float = math.inf) -> float:
        span = f"from {least} up" if math.isinf(most) else f"from {least} to {most}"
        return float(self._checked(key, f"a number {span}", lambda value: _is_number(value) and least <= value <= most))

    def is_null(self, key: str) -> bool:
        return OmegaConf.select(self._config, key, default=_ABSENT) is None

    def text(self, key: str) -> str:
        return str(self._checked(key, "text", lambda value: isinstance(value, str) and value != ""))

    def switch(self, key: str) -> bool:
        return bool(self._checked(key, "true or false", lambda value: isinstance(value, bool)))

    def choice(self, key: str, choices: Sequence[str]) -> str:
        return str(self._checked(key, f"one of {', '.join(choices)}", lambda value: value in choices))

    def optional_text(self, key: str) -> str | None:
        text = self._checked(
            key, "text or null", lambda value: value is None or (isinstance(value, str) and value != "")
        )
        return None if text is None else str(text)

    def _checked(self, key: str, rule: str, holds: Callable[[Any], bool]) -> Any:
        value = OmegaConf.select(self._config, key, default=_ABSENT)
        if value is _ABSENT:
            raise ToolkitError(f"The config has no '{key}', which must be {rule}. Add it with +{key}=VALUE.")
        if not holds(value):
            raise ToolkitError(f"'{key}' is {json.dumps(value, default=str)}, but must be {rule}. Set {key}=VALUE.")
        return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
