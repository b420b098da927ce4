"""A run may have several `run.steps` loops. A resume restores the end of each earlier one, and runs the code after it.

So each checkpoint holds those ends too, as links under names that begin with the loop's, and needs no other checkpoint.
"""

import re
from pathlib import Path

from toolkit.record.checkpoints import LOOP_VARIABLES, TENSOR_DIGESTS, TRAINING_STATE, Checkpoint
from toolkit.record.files import link_or_copy, read_json

_OF_AN_EARLIER_LOOP = re.compile(r"loop-\d+(-best)?\.")
_RESTORED = (".safetensors", f"{TRAINING_STATE}.json", f"{LOOP_VARIABLES}.json")


def prefix_of(loop: int, is_best: bool = False) -> str:
    return f"loop-{loop}{'-best' * is_best}."


def is_of_an_earlier_loop(name: str) -> bool:
    return _OF_AN_EARLIER_LOOP.match(name) is not None


def take_over(
    folder: Path, previous: Checkpoint, ends_a_loop: bool, loaded_best: Checkpoint | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Fill the `folder` of the checkpoint that follows `previous`. Returns its new files' and tensors' SHA-256s."""
    sources = {name: (previous, name) for name in previous.index["files"] if is_of_an_earlier_loop(name)}
    listed: dict[str, str] = read_json(previous.path / TENSOR_DIGESTS)
    digests = {name: each for name, each in listed.items() if is_of_an_earlier_loop(name)}
    if ends_a_loop:
        digests |= {prefix_of(previous.loop) + name: each for name, each in listed.items() if name not in digests}
        for each in filter(None, (previous, loaded_best)):
            own = (name for name in each.index["files"] if name.endswith(_RESTORED) and not is_of_an_earlier_loop(name))
            sources |= {prefix_of(previous.loop, each is loaded_best) + name: (each, name) for name in own}
    for target, (checkpoint, name) in sources.items():
        link_or_copy(checkpoint.path / name, folder / target)
    return {target: checkpoint.index["files"][name] for target, (checkpoint, name) in sources.items()}, digests
