"""Word pydantic's complaints about a config: the dotted key, its value and the whole rule.

A complaint names only the one bound that failed, so the rule is read from the JSON Schema of the declared class.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from toolkit.config.keys import Config
from toolkit.config.toolkit_keys import WORDING
from toolkit.errors import did_you_mean

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

Schema = dict[str, Any]

UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_ABSENT = object()
_KINDS = {"boolean": "true or false", "null": "null", "string": "text", "array": "a list", "object": "a section"}
_TOLD_BY_THE_SCHEMA = re.compile(
    r".*_type|(int|float|bool)_parsing|int_from_float|(greater|less)_than.*|literal_error|enum|union_tag.*"
)


class _Tolerant(GenerateJsonSchema):
    """A field that JSON Schema cannot describe is still checked, and pydantic's own words explain it."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}

    def emit_warning(self, kind: Any, detail: str) -> None:
        pass


def schema_of(adapter: TypeAdapter[Any]) -> Schema:
    schema = adapter.json_schema(schema_generator=_Tolerant)
    return _followed(schema, schema)


@dataclass(frozen=True)
class Refusal:
    """One complaint, placed in the config and in the schema."""

    error: "ErrorDetails"
    value: Any
    schema: Schema
    path: tuple[str, ...] = ()
    # The schema of the section that holds the key.
    section: Schema | None = None
    # The way to the member of a union that was tried, if the complaint comes from one.
    member: tuple[str | int, ...] = ()

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def is_missing(self) -> bool:
        return self.value is _ABSENT and self.error["type"] in ("missing", "union_tag_not_found")

    @property
    def is_unknown(self) -> bool:
        return self.error["type"] in UNKNOWN_KEY


def place(error: "ErrorDetails", root: Schema, config: Config) -> Refusal:
    """Follow the complaint's location, in which a union's member is named as if it were a key."""
    found, schema = Refusal(error, config, root), root
    for depth, part in enumerate(error["loc"]):
        if WORDING in schema:
            break
        members = [each for each in _members(schema, root) if each.get("type") != "null"]
        if len(members) > 1:
            found = replace(found, member=error["loc"][: depth + 1])
            schema = _member_named(str(part), schema, members, root)
            continue
        section = members[0] if members else schema
        if error["type"] == "missing" and isinstance(part, int) and depth == len(error["loc"]) - 1:
            count = len(section.get("prefixItems", []))
            return replace(found, error={**error, "type": "too_short", "msg": f"Tuple should have {count} items"})
        found = _enter(found, section, part, root)
        schema = found.schema
    if error["type"].startswith("union_tag") and (tags := _tags(found.schema)):
        found = replace(_enter(found, {}, tags["propertyName"], root), schema={"enum": list(tags["mapping"])})
    return found


def likeliest(refusals: Sequence[Refusal]) -> Refusal:
    """Of a union's members, the one that fits best. An unknown key comes first, since it may explain a missing one."""
    counts = Counter(member for member, _ in {(each.member, each.path) for each in refusals} if member)
    return min(refusals, key=lambda each: (counts[each.member], not each.is_unknown, -len(each.path)))


def explain(refusal: Refusal, root: Schema) -> str:
    key, error, rule = refusal.key, refusal.error, _rule(refusal.schema, root)
    if refusal.is_unknown:
        known = (refusal.section or {}).get("properties", {})
        holder = f"'{'.'.join(refusal.path[:-1])}'" if refusal.path[:-1] else "The experiment"
        return f"'{key}' is not a known key.{did_you_mean(refusal.path[-1], known)} {holder} takes: {', '.join(known)}."
    if refusal.is_missing:
        return f"The config has no '{key}'{rule and f', which must be {rule}'}. Add it with +{key}=VALUE."
    if error["type"] == "missing":
        return f"'{key}' has no value, since it is or needs a ???."
    found = f"'{key}'" if key else "The config"
    if refusal.path[-1:] == ("[key]",):
        found = f"The key '{refusal.path[-2]}' in '{'.'.join(refusal.path[:-2])}'"
    is_about_a_section = isinstance(refusal.value, dict) and "error" in error.get("ctx", {})
    if key and refusal.value is not _ABSENT and not is_about_a_section:
        found += f" is {json.dumps(refusal.value, default=str)}, but"
    if rule and (WORDING in refusal.schema or _TOLD_BY_THE_SCHEMA.fullmatch(error["type"])):
        return f"{found} must be {rule}."
    if demand := re.match(r"\w+ should (.*)", error["msg"]):
        return f"{found} must {demand[1]}."
    return f"{found} is refused: {str(error.get('ctx', {}).get('error', error['msg'])).rstrip('.')}."


def _enter(found: Refusal, section: Schema, part: str | int, root: Schema) -> Refusal:
    if isinstance(part, int):
        value = found.value[part] if isinstance(found.value, list) and part < len(found.value) else _ABSENT
        inner = dict(enumerate(section.get("prefixItems", []))).get(part, section.get("items"))
    else:
        value = found.value.get(part, _ABSENT) if isinstance(found.value, dict) else _ABSENT
        inner = section.get("properties", {}).get(part, section.get("additionalProperties"))
    schema = _followed(inner, root) if isinstance(inner, dict) else {}
    return replace(found, value=value, schema=schema, path=(*found.path, str(part)), section=section)


def _followed(schema: Schema, root: Schema) -> Schema:
    return root["$defs"][schema["$ref"].rpartition("/")[2]] | schema if "$ref" in schema else schema


def _members(schema: Schema, root: Schema) -> list[Schema]:
    members = [_followed(each, root) for each in (*schema.get("anyOf", []), *schema.get("oneOf", []))]
    return [inner for each in members for inner in _members(each, root) or [each]]


def _tags(schema: Schema) -> Schema:
    """The key that tells a union's members apart, and the member for each of its values."""
    return next((each["discriminator"] for each in (schema, *schema.get("anyOf", [])) if "discriminator" in each), {})


def _member_named(label: str, union: Schema, members: list[Schema], root: Schema) -> Schema:
    if isinstance(reference := _tags(union).get("mapping", {}).get(label), str):
        return _followed({"$ref": reference}, root)
    kind = "object" if label.startswith("dict[") else "array"
    named = [each for each in members if each.get("title") in re.findall(r"\w+", label)]
    return next(iter(named + [each for each in members if each.get("type") == kind]), {})


def _rule(schema: Schema, root: Schema) -> str:
    """Empty if the schema does not tell."""
    if WORDING in schema:
        return str(schema[WORDING])
    if members := [_rule(each, root) for each in _members(schema, root)]:
        return ", or ".join(dict.fromkeys(members)) if all(members) else ""
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        listed = ", ".join(each if isinstance(each, str) else json.dumps(each) for each in choices)
        return listed if len(choices) == 1 else f"one of {listed}"
    if schema.get("type") in ("integer", "number"):
        return f"a {'whole ' if schema['type'] == 'integer' else ''}number {_span(schema)}".rstrip()
    if schema.get("properties"):
        return f"a section with the keys {', '.join(schema['properties'])}"
    return _KINDS.get(str(schema.get("type")), "")


def _span(schema: Schema) -> str:
    words = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}
    bounds = {word: schema[name] for name, word in words.items() if name in schema}
    if bounds.keys() == {"from"}:
        return f"from {bounds['from']} up"
    if bounds.keys() == {"from", "up to"}:
        return f"from {bounds['from']} to {bounds['up to']}"
    return " and ".join(f"{word} {bound}" for word, bound in bounds.items())
