"""Read configs by dotted key, and tell which keys make an experiment what it is."""

import hashlib
import json
import os
import re
from typing import Any

from toolkit.config.secrets.rules import Place, as_text, children, secret_spans
from toolkit.config.toolkit_keys import NEWEST_KEYS, OPERATIONAL, DeepSpeedKeys, ToolkitKeys, added_after

Config = dict[str, Any]

# The experiment's own keys that a resume may raise.
LENGTHS = ("steps", "epochs")
# toolkit writes these into the config of a run that starts from another's weights, or from its whole state.
INIT_KEY, INIT_DIGEST, BRANCH_DIGEST = "init_from", "init_digest", "branch_digest"
_ARITHMETIC = "arithmetic"
# The keys that came after the first release, with their defaults. `compile` is the built-in experiments'.
_ADDED: Config = {key: getattr(ToolkitKeys(), key) for key in added_after(1)} | {"compile": False}
_SECRET = re.compile(r"(?<!\\)\$\{oc\.env:(\w+)\}")


def flatten(config: Config, prefix: str = "") -> Config:
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def data_root(config: Config) -> str | None:
    root = flatten(config).get("data.root")
    return root if isinstance(root, str) else None


def dotted(entry: str) -> str:
    """`module:function` is another spelling of `module.function`."""
    return entry if ".py:" in entry else entry.replace(":", ".")


def split_entry(entry: str) -> tuple[str | None, str, str]:
    """The script's path if `entry` has the form `path.py:function`, the module's name, and the function's."""
    script, colon, function = entry.rpartition(":")
    if colon:
        return script, script.rpartition("/")[2].removesuffix(".py"), function
    return None, *entry.rpartition(".")[::2]


def deepspeed_stage(keys: DeepSpeedKeys) -> int:
    """`deepspeed.stage`, or else that of `deepspeed.config`. With neither it is 1, which shards and is exact."""
    stage = keys.stage
    if stage is None and keys.config and isinstance(keys.config, dict):
        stage = flatten(keys.config).get("zero_optimization.stage", 0)
    return stage if stage in (0, 1, 2, 3) else 1


def operational_keys(config: Config, format_version: int | None = None) -> frozenset[str]:
    """The top-level keys that cannot change this config's result."""
    is_portable = config.get(_ARITHMETIC) == "portable" and _ARITHMETIC not in added_after(format_version)
    return OPERATIONAL | {"threads"} if is_portable else OPERATIONAL


def identity(config: Config) -> str:
    """A hash that two configs share when they describe the same experiment."""
    return _hash(_defining(config))


def has_identity(config: Config, recorded: str) -> bool:
    """An earlier release hashed the later keys too, where an experiment had them as its own."""
    return any(recorded == _hash(_defining(config, format_version)) for format_version in range(1, NEWEST_KEYS + 1))


def differences(old: Config, new: Config, format_version: int | None = None) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each differing key that can change a result. An absent key reads as None.

    `format_version` is that of the stored run, in which `arithmetic` may be the experiment's own key.
    """
    free = operational_keys(old, format_version) & operational_keys(new, format_version)
    before, after = _defining(old, operational=free), _defining(new, operational=free)
    flat_old, flat_new = flatten(old), flatten(new)
    keys = sorted(before.keys() | after.keys())
    return {
        key: (before.get(key), after.get(key))
        for key in keys
        # NaN differs from itself; its spelling does not.
        if before.get(key, ...) != after.get(key, ...) and repr(before.get(key, ...)) != repr(after.get(key, ...))
        if not _differ_in_hiding_alone(tuple(key.split(".")), flat_old.get(key), flat_new.get(key))
    }


def _differ_in_hiding_alone(place: Place, old: Any, new: Any) -> bool:
    """What counts as a secret depends on the environment and the release, so a value may be hidden on one side only."""
    return bool(_SECRET.search(repr([old, new]))) and _blanked(place, old) == _blanked(place, new)


def _blanked(place: Place, value: Any) -> Any:
    if isinstance(value, dict | list):
        return {key: _blanked(inner, item) for key, inner, item in children(value, place)}
    if not isinstance(text := as_text(value, place), str):
        return value
    text = _SECRET.sub(lambda variable: os.environ.get(variable[1], "<secret>"), text)
    for start, end in reversed(secret_spans(place, text)):
        text = f"{text[:start]}<secret>{text[end:]}"
    return text


def _hash(defining: Config) -> str:
    return hashlib.sha256(json.dumps(defining, sort_keys=True).encode()).hexdigest()


def _defining(config: Config, format_version: int | None = None, operational: frozenset[str] | None = None) -> Config:
    """As the release of that format saw it. None stands for this one."""
    later = added_after(format_version)
    # The weights count, and not where they were found. Without their digest, the key is the experiment's own.
    operational = operational or operational_keys(config, format_version)
    ignored = (operational | {INIT_KEY} if config.get(INIT_DIGEST) else operational) - later
    # At its default, a key that came after the first release counts as absent.
    absent = {key: value for key, value in _ADDED.items() if key not in later and format_version != 1}
    flat = flatten({key: value for key, value in config.items() if key not in ignored})
    flat = {key: value for key, value in flat.items() if repr(absent.get(key, ...)) != repr(value)}  # 0 is not False
    if flat.get("backend") == "fsdp":  # it gives the same bits
        flat["backend"] = "exact"
    return {key: _SECRET.sub("<secret>", value) if isinstance(value, str) else value for key, value in flat.items()}
