"""A checkpoint holds settings too, such as a learning rate. Restoring it must not undo one that the user changed."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from toolkit.core.tensors import SCALARS, value_digest

_LONGEST_LIST = 64


def outline(value: Any) -> Any:
    """JSON of the same shape as `value`, with a hash in place of each item."""
    if isinstance(value, Mapping):
        return {_hash(key): outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return [outline(item) for item in value]
    return _hash(value)


@dataclass(frozen=True)
class Merge:
    """Compares three values: as the earlier set-up made it, as this one did, and as the checkpoint has it."""

    # With another seed, a tensor differs because it is random, and the trained weights go with the old one.
    same_seed: bool
    notify: Callable[[str], None]

    def __call__(self, name: str, earlier_outline: Any, new: Any, saved: Any) -> Any:
        if earlier_outline is None or outline(new) == earlier_outline:
            return saved
        if isinstance(earlier_outline, dict) and isinstance(new, Mapping) and isinstance(saved, dict):
            for key in saved.keys() & new.keys():
                saved[key] = self(f"{name}.{key}", earlier_outline.get(_hash(key)), new[key], saved[key])
            return saved
        are_lists = all(type(each) in (list, tuple) for each in (earlier_outline, new, saved))
        if are_lists and len(earlier_outline) == len(new) == len(saved):
            triples = enumerate(zip(earlier_outline, new, saved, strict=True))
            return type(saved)(self(f"{name}[{place}]", *triple) for place, triple in triples)
        if outline(saved) == earlier_outline:
            return new if self.same_seed or not hasattr(new, "shape") else saved
        if isinstance(new, SCALARS) and self.same_seed:
            self.notify(f"'{name}' starts again from its new setting, {new!r}.")
            return new
        return saved


def _hash(value: Any) -> str:
    return hashlib.sha256(repr(value_digest(value)).encode()).hexdigest()[:12]
