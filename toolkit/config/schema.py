"""Check toolkit's own keys of a config against their types in `toolkit_keys.py`."""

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
