"""A record's config is resolved, so an override of it does not reach the keys that interpolate the overridden one."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from toolkit.config.compose import compose
from toolkit.config.files import SUFFIXES, find_config
from toolkit.config.keys import Config, differences, flatten


def dependent_overrides(
    old: Config, new: Config, folder: Path, name: str, overrides: list[str], format_version: int | None = None
) -> list[str]:
    """Overrides for those keys. `old` was composed from the config `name` in `folder`, with `overrides`."""
    primary, changed = find_config(name, [folder]), differences(old, new)
    files = (path for path in folder.rglob("*") if path.suffix in SUFFIXES)
    if not (primary and changed and any(b"${" in path.read_bytes() for path in files)):
        return []
    composed = partial(compose, str(primary), format_version=format_version)
    first = composed(overrides)
    interpolated = {key for key, text in first.spelling.items() if "${" in text}
    # An extension or an earlier branch has changed these since.
    moved = _setting(old, (differences(first.config, old).keys() & first.spelling.keys()) - interpolated)
    before = flatten(composed([*overrides, *moved]).config if moved else first.config)
    after = flatten(composed([*overrides, *moved, *_setting(new, changed)]).config)
    recorded = flatten(old)
    # A value that does not come out as recorded was overridden since, or drawn at random.
    followers = [key for key in sorted(interpolated - changed.keys()) if before.get(key, ...) == recorded.get(key)]
    return _setting(after, [key for key in followers if after.get(key) != before[key]])


def _setting(config: Config, keys: Iterable[str]) -> list[str]:
    flat = flatten(config)
    return [f"++{key}={_spelt(flat[key])}" for key in keys if key in flat]


def _spelt(value: Any) -> str:
    """In Hydra's grammar, which has neither JSON's escapes nor its quoted keys."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    return QuotedString(value, Quote.single).with_quotes() if isinstance(value, str) else json.dumps(value)
