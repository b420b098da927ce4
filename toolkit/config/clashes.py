"""Another project's config may have keys that are named like ours, and mean the same or something else."""

import re

from toolkit.config.keys import Config

# For these, null means "whatever is usual". A section cannot take its place: `if config.wandb:` would turn true.
_NULL_IS_DEFAULT = ("seed", "device", "precision", "tags")
_HINTS = {
    "device": " CUDA_VISIBLE_DEVICES chooses the cards, and run.device is this rank's.",
    "precision": " Lightning's 32, 16-mixed and bf16-mixed are fp32, fp16 and bf16 here.",
    "checkpoint": " To go on from a checkpoint of toolkit's, use toolkit resume.",
    "wandb": " To log to W&B, set wandb.mode=online.",
    "deepspeed": " Choose a file with backend=deepspeed deepspeed.config=FILE.",
}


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
    hint = _HINTS.get(named[1], "")
    return f"{message}{hint} toolkit reads '{named[1]}' itself: if yours means something else, rename it."
