"""Fill an experiment's own dataclass or pydantic model from the config."""

import json
import re
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from omegaconf import OmegaConf
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from toolkit.config.keys import Config
from toolkit.config.missing import without_missing
from toolkit.config.refusals import Refusal, Schema, explain, likeliest, place, schema_of
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.errors import ToolkitError

T = TypeVar("T")

_OURS = {each.name for each in fields(ToolkitKeys)}
_CONVERTED = ("int_type", "float_type", "bool_type")


def read_settings(declared: type[T], stored: Config) -> T:
    """Messages quote `stored`, the unresolved config, in which a secret is only its variable's name."""
    adapter, schema = _describe(declared)
    config = without_missing(OmegaConf.create(stored))
    if schema.get("additionalProperties") is False:
        ours = _OURS - schema["properties"].keys()
        config = {key: value for key, value in config.items() if key not in ours}
    refusals = _slips(adapter, schema, config, stored)
    try:
        settings = adapter.validate_python(config)
        if not refusals:
            return settings
    except ValidationError as error:
        refusals += [place(each, schema, stored) for each in error.errors()]
    refusal = likeliest(refusals)
    is_a_value = isinstance(refusal.value, str | int | float | list | None) and not refusal.is_unknown
    advice = f" Set {refusal.key}=VALUE." if is_a_value else ""
    raise ToolkitError(Secrets.named_by(stored).hide(explain(refusal, schema) + advice))


def _describe(declared: type[T]) -> tuple[TypeAdapter[T], Schema]:
    if not isinstance(declared, type) or not (is_dataclass(declared) or issubclass(declared, BaseModel)):
        is_class = isinstance(declared, type)
        given = f"the class {declared.__name__}" if is_class else f"an instance of {type(declared).__name__}"
        raise ToolkitError(
            f"run.settings got {given}, but takes a dataclass or a pydantic model. "
            "Put @dataclass above your class, and pass the class itself: run.settings(Settings)."
        )
    try:
        adapter: TypeAdapter[T] = TypeAdapter(declared)
        return adapter, schema_of(adapter)
    except PydanticUserError as error:
        reason = re.split(r"[.;] ", error.message)[0]
        raise ToolkitError(
            f"A config cannot fill {declared.__name__}: {reason}. Give each field a type "
            "such as int, float, bool, str, Path, a list, or a dataclass that is defined at the top of its module."
        ) from None


def _slips(adapter: TypeAdapter[Any], schema: Schema, config: Config, stored: Config) -> list[Refusal]:
    """What pydantic usually lets pass: a key that its section lacks, "5" or true as a number, "no" or 1 as a switch.

    Only for JSON does its strict mode take a section for a dataclass, a list for a tuple, and text for a path.
    """
    text = json.dumps(json.loads(json.dumps(config, default=str), parse_float=_whole_if_it_can_be), ensure_ascii=False)
    try:
        adapter.validate_json(text.encode(errors="replace"), strict=True, extra="forbid")
    except ValidationError as error:
        refusals = [place(each, schema, stored) for each in error.errors()]
        return [each for each in refusals if each.error["type"] in _CONVERTED or _is_stray(each)]
    return []


def _whole_if_it_can_be(spelling: str) -> int | float:
    """1e6 is a fair way to write a whole number."""
    number = float(spelling)
    return int(number) if number.is_integer() else number


def _is_stray(refusal: Refusal) -> bool:
    """The top level and our own sections hold keys that an experiment need not declare."""
    is_shared = len(refusal.path) < 2 or refusal.path[0] in _OURS or refusal.key == "data.root"
    return refusal.is_unknown and not is_shared and not (refusal.section or {}).get("additionalProperties")
