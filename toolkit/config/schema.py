"""Check toolkit's own keys against their types in `toolkit_keys.py`, and find keys that look like mistyped ones."""

import re
from dataclasses import fields
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model

from toolkit.config.keys import Config
from toolkit.config.refusals import explain, likeliest, place, schema_of
from toolkit.config.toolkit_keys import ToolkitKeys, format_that_added, section_of
from toolkit.config.validate import Rule
from toolkit.errors import ToolkitError


def _model_of(keys: type) -> type[BaseModel]:
    declared: dict[str, Any] = {
        each.name: (
            _model_of(section) if (section := section_of(each.type)) else each.type,
            ... if format_that_added(each.type) == 1 else None,
        )
        for each in fields(keys)
    }
    # Strict, because a config is stored as it was written: no value here is converted for those who read it later.
    # At the top level, the other keys are the experiment's.
    strictly = ConfigDict(strict=True, extra="ignore" if keys is ToolkitKeys else "forbid")
    return create_model(keys.__name__, __config__=strictly, **declared)


_MODEL = _model_of(ToolkitKeys)
# Ordinary names that lie one slip away from a key of ours.
_OTHER_WORDS = {"bags", "devices", "feed", "lags", "need", "seek", "seen", "speed", "taps", "threats", "walkers"}
_OTHER_WORDS |= {"prerank", "rerank"}


def check_toolkit_keys(config: Config) -> None:
    try:
        _MODEL.model_validate(config)
    except ValidationError as error:
        schema = schema_of(TypeAdapter(_MODEL))
        refusal = likeliest([place(each, schema, config) for each in error.errors()])
    else:
        return
    if refusal.is_missing:
        raise ToolkitError(f"'{refusal.key}' was removed from the config, but every run needs it. Leave it in.")
    raise ToolkitError(explain(refusal, schema))


def rules(section: type[BaseModel] = _MODEL) -> dict[str, Any]:
    """Each key's `Rule`, or for a section those of its own keys."""
    return {
        name: rules(field.annotation)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        else Rule(f"a value for '{name}'", partial(_accepts, section, name))
        for name, field in section.model_fields.items()
    }


def _accepts(section: type[BaseModel], name: str, value: Any) -> bool:
    try:
        section.model_validate({name: value})
    except ValidationError as error:
        return all(each["loc"][0] != name for each in error.errors())
    return True


_RULES = rules()


def near_misses(config: Config, spelling: dict[str, str]) -> dict[str, str]:
    """Each such key that no interpolation reads, with the key that it resembles."""
    interpolations = " ".join(text.partition("${")[2] for text in spelling.values())
    read = set(re.findall(r"[\w-]+", interpolations))
    meant = {key: _meant(key, value) for key, value in config.items() if key not in _RULES and key not in read}
    return {key: ours for key, ours in meant.items() if ours}


def _meant(key: str, value: Any) -> str | None:
    section, dot, inner = key.partition(".")
    if dot and isinstance(_RULES.get(section), dict):
        return f"{section}: {{{inner}: ...}}"
    typed = _letters(key)
    for name, rule in _RULES.items():
        ours = _letters(name)
        if typed == ours:
            return name
        if typed in _OTHER_WORDS or not _within(typed, ours, 2 if len(ours) >= 9 else 1):
            continue
        # One slip in a long name is no accident. A plural or a short name may be a key in its own right.
        is_misspelt = len(ours) >= 7 and _within(typed, ours, 1) and not typed.startswith(ours.removesuffix("s"))
        if is_misspelt or _fits(value, rule):
            return name
    return None


def _letters(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()


def _fits(value: Any, rule: Rule | dict[str, Rule]) -> bool:
    if isinstance(rule, Rule):
        return value is not None and rule.holds(value)
    return isinstance(value, dict) and bool(value.keys() & rule.keys())


def _within(typed: str, word: str, slips: int) -> bool:
    """A slip adds, drops or replaces a letter, or swaps two."""
    if typed == word or not slips:
        return typed == word
    if typed[:1] == word[:1]:
        return _within(typed[1:], word[1:], slips)
    rests = [(typed[1:], word), (typed, word[1:]), (typed[1:], word[1:])]
    rests += [(typed[2:], word[2:])] if typed[:2] == word[1::-1] else []
    return any(_within(*rest, slips - 1) for rest in rests)
