"""Check a config before any rank starts, and the arguments of our own functions."""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, get_args

from toolkit.config.keys import Config, data_root, dotted, flatten
from toolkit.config.metric_names import better_way
from toolkit.config.toolkit_keys import Precision
from toolkit.errors import ToolkitError

PRECISIONS: tuple[str, ...] = get_args(Precision)
# The values that a portable run may have, and why it may have no others.
_PORTABLE: dict[str, tuple[tuple[Any, ...], str]] = {
    "precision": (("fp32",), "the portable kernels compute in float32 alone"),
    "backend": (("exact", "fsdp"), "that backend's sums and updates are not ours to fix"),
    "determinism.tf32": ((False,), "only some GPUs have TF32"),
    "determinism.cudnn_benchmark": ((False,), "it chooses kernels by the clock"),
    "determinism.kernels": ((True,), "it allows kernels that do not repeat even on one machine"),
}


@dataclass(frozen=True)
class Rule:
    wording: str
    holds: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(f"{self.wording}, or {other.wording}", lambda value: self.holds(value) or other.holds(value))

    def check(self, key: str, value: Any) -> None:
        if not self.holds(value):
            raise ToolkitError(f"'{key}' is {json.dumps(value, default=repr)}, but must be {self.wording}.")


def whole(least: int, most: int | None = None) -> Rule:
    wording = f"a whole number from {least} " + ("up" if most is None else f"to {most}")
    return Rule(wording, lambda value: type(value) is int and least <= value and (most is None or value <= most))


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


NULL = Rule("null", lambda value: value is None)
TEXT = Rule("text", lambda value: isinstance(value, str) and value != "")
SWITCH = Rule("true or false", lambda value: isinstance(value, bool))
POSITIVE = Rule("a number above 0", lambda value: type(value) in (int, float) and value > 0)
NOT_NEGATIVE = Rule("a number from 0 up", lambda value: type(value) in (int, float) and value >= 0)


def validate(config: Config, unchecked: Collection[str]) -> Config:
    """Check `config`, and settle the spellings that have one meaning (`steps=1e3`, `~/data`) in place."""
    from toolkit.config.schema import check_toolkit_keys

    _settle_spellings(config)
    _check_storable(config, "")
    if isinstance(config.get("data"), dict):
        (TEXT | NULL).check("data.root", config["data"].get("root"))
    check_toolkit_keys({key: value for key, value in config.items() if key not in unchecked})
    if config.get("arithmetic") == "portable" and "arithmetic" not in unchecked:
        _check_portable(flatten(config))
    if "steps" in config:
        (whole(0) | NULL).check("steps", config["steps"])
    for prefix, batch_size, micro_batch_size in batch_sizes(config):
        check_batch_sizes(batch_size, micro_batch_size, prefix)
    return config


def batch_sizes(section: Config, prefix: str = "") -> list[tuple[str, Any, Any]]:
    """Each section that sets both `batch_size` and `micro_batch_size`, with the two values."""
    sizes = (section.get("batch_size"), section.get("micro_batch_size"))
    is_open = any(size in (None, "???") or "${" in str(size) for size in sizes)  # `run.loader` checks those
    found = [] if is_open else [(prefix, *sizes)]
    for key, value in section.items():
        if isinstance(value, dict):
            found += batch_sizes(value, f"{prefix}{key}.")
    return found


def check_batch_sizes(batch_size: Any, micro_batch_size: Any, prefix: str = "") -> None:
    whole(1).check(f"{prefix}batch_size", batch_size)
    whole(1).check(f"{prefix}micro_batch_size", micro_batch_size)
    if batch_size % micro_batch_size:
        divisor = next(size for size in range(min(micro_batch_size, batch_size), 0, -1) if batch_size % size == 0)
        raise ToolkitError(
            f"{prefix}micro_batch_size={micro_batch_size} does not divide {prefix}batch_size={batch_size}. "
            f"A batch is cut into equal micro-batches: try {prefix}micro_batch_size={divisor}."
        )


def _check_portable(flat: Config) -> None:
    for key, (allowed, reason) in _PORTABLE.items():
        if flat[key] not in allowed:
            found, *choices = (f"{key}={str(value).lower()}" for value in (flat[key], *allowed))
            raise ToolkitError(
                f"{found} does not go with arithmetic=portable: {reason}. "
                f"Set {' or '.join(choices)}, or train with arithmetic=native."
            )


def _settle_spellings(config: Config) -> None:
    if isinstance(config.get("entry"), str):
        config["entry"] = dotted(config["entry"])
    if config.get("device") in ("gpu", "cuda:0"):
        config["device"] = "cuda"
    sections = {name: value if isinstance(value := config.get(name), dict) else {} for name in ("checkpoint", "data")}
    for section, key in ((config, "steps"), (sections["checkpoint"], "every")):
        if isinstance(section.get(key), float) and section[key].is_integer():
            section[key] = int(section[key])
    if sections["checkpoint"].get("best_mode") == "auto":
        sections["checkpoint"]["best_mode"] = better_way(str(sections["checkpoint"].get("best_metric")))
    for section, key in ((config, "run_dir"), (sections["data"], "root")):
        if type(section.get(key)) is int:
            section[key] = str(section[key])
    if root := data_root(config):
        config["data"]["root"] = os.path.expanduser(root)  # noqa: PTH111 (Path would also respell it)


def _check_storable(value: Any, key: str) -> None:
    """The ranks read the config back from JSON, which would turn the key 5 into "5" without a word."""
    if isinstance(value, dict):
        for name, item in value.items():
            if not isinstance(name, str):
                raise ToolkitError(
                    f"'{key}' has the key {name}, but keys must be text. Put it in quotes, or use a list."
                )
            _check_storable(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            _check_storable(item, key)
    elif not isinstance(value, str | int | float | None):
        raise ToolkitError(f"'{key}' is {type(value).__name__}, but a config holds numbers, text, lists and sections.")
