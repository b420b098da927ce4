"""Another project's config may have keys that are named like ours, and mean the same or something else."""

import re
from difflib import get_close_matches
from typing import Any

from toolkit.config.keys import Config

# Where the record keeps the experiment's own values for the sections below.
OWN_VALUES = "own_values"
# Where it names the classes of a structured config, as pairs of a dotted key and `module:name`.
CLASSES = "config_classes"
SHARED_SECTIONS = ("checkpoint", "wandb")
# For these, null means "whatever is usual". A section cannot take its place: `if config.wandb:` would turn true.
_NULL_IS_DEFAULT = ("seed", "device", "precision", "tags")
_HINTS = {
    "device": " CUDA_VISIBLE_DEVICES chooses the cards, and run.device is this rank's.",
    "precision": " Lightning's 32, 16-mixed and bf16-mixed are fp32, fp16 and bf16 here.",
    "checkpoint": " To go on from a checkpoint of toolkit's, use toolkit resume.",
    "wandb": " To log to W&B, set wandb.mode=online.",
    "deepspeed": " Choose a file with backend=deepspeed deepspeed.config=FILE.",
}


def is_foreign(stated: Any, ours: Config) -> bool:
    """Whether a file's value for one of our sections was written for other code. A slip of the pen is not."""
    if not isinstance(stated, dict):
        return True
    unknown = [str(key) for key in stated if key not in ours]
    return bool(unknown) and not any(get_close_matches(key, ours, 1, 0.8) for key in unknown)


def with_own_values(config: Config) -> Config:
    """The config as the experiment sees it."""
    own, config = config.get(OWN_VALUES), {key: value for key, value in config.items() if key != CLASSES}
    return {key: value for key, value in config.items() if key != OWN_VALUES} | own if isinstance(own, dict) else config


def fill_nulls(config: Config, defaults: Config) -> list[str]:
    """Returns the notices."""
    nulls = [key for key in _NULL_IS_DEFAULT if key in config and config[key] is None]
    config.update({key: defaults[key] for key in nulls})
    return [f"seed is null, so the run uses seed={config['seed']}: every run has a seed."] if "seed" in nulls else []


def with_advice(message: str, defaults: Config) -> str:
    """`message` is a refusal that starts with the key."""
    named = re.match(r"'(\w+)", message)
    if not named or named[1] not in (*defaults, "steps") or named[1] == "entry" or "was removed" in message:
        return message
    hint = _HINTS.get(message.split("'")[1], "")  # none fits a key within a section
    return f"{message}{hint} toolkit reads '{named[1]}' itself: if yours means something else, rename it."
