"""`init_from`: which of the parent's tensors belongs in each of a module's, although their names may differ."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import torch

from toolkit.errors import ToolkitError, abbreviate

Name = tuple[str, ...]
Shapes = Mapping[str, torch.Size]

# What PEFT and torch.compile put around a layer.
_WRAPPERS = r"base_layer|_orig_mod"
# PEFT keeps two copies of each of its `modules_to_save`: the one that it found, and the one that trains.
_COPIES = r"original_module|modules_to_save\.[^.]+"


class Pairing:
    """One model may be a part of the other, as an encoder is of a classifier."""

    def __init__(self, module: str, ours: Shapes, theirs: Shapes, pairs_copies: bool) -> None:
        around = f"{_WRAPPERS}|{_COPIES}" if pairs_copies else _WRAPPERS
        self._around = re.compile(rf"(?<![^.])(?:{around})\.")
        own, other = self._by_name(ours), self._by_name(theirs)
        own_shapes = {name: ours[keys[-1]] for name, keys in own.items()}
        other_shapes = {name: theirs[keys[-1]] for name, keys in other.items()}
        self._here, self._there = _common_part(module, own_shapes, other_shapes)
        # Their key for each of ours.
        self.pairs = {
            key: _likeliest(key, other[found])
            for name, keys in own.items()
            if (found := self._name_there(name)) in other
            for key in keys
        }
        used = {self._name_of(key) for key in self.pairs.values()}
        self._unused = {name: keys[-1] for name, keys in other.items() if name not in used}

    def unused_in(self, path: str) -> dict[str, str]:
        """By their last part, the keys of the parent's tensors that lie in our submodule `path` and have no pair."""
        place = self._name_there(self._name_of(f"{path}.".lstrip("."))[:-1])
        return {name[-1]: key for name, key in self._unused.items() if name[:-1] == place}

    def _name_of(self, key: str) -> Name:
        return tuple(self._around.sub("", key).split("."))

    def _by_name(self, keys: Iterable[str]) -> dict[Name, list[str]]:
        found = defaultdict(list)
        for key in keys:
            found[self._name_of(key)].append(key)
        return dict(found)

    def _name_there(self, name: Name) -> Name | None:
        return self._there + name[len(self._here) :] if name[: len(self._here)] == self._here else None


def quoted(names: Iterable[str]) -> str:
    return abbreviate(map(repr, names)) or "no module"


def _likeliest(ours: str, theirs: list[str]) -> str:
    """Of several copies, the one in the same role, or else the one that the parent trained."""
    role = re.findall(_COPIES, ours)
    return max(reversed(theirs), key=lambda key: (re.findall(_COPIES, key) == role, ".modules_to_save." in key))


def _common_part(module: str, own: dict[Name, torch.Size], other: dict[Name, torch.Size]) -> tuple[Name, Name]:
    """Its place in our model and in theirs, at least one of which is the whole."""
    sizes: Counter[tuple[Name, Name]] = Counter()
    for name, shape in own.items():
        for cut in range(len(name)):
            if other.get(name[cut:]) == shape:
                sizes[name[:cut], ()] += shape.numel()
    for name, shape in other.items():
        for cut in range(1, len(name)):
            if own.get(name[cut:]) == shape:
                sizes[(), name[:cut]] += shape.numel()
    most = max(sizes.values(), default=0)
    places = [((), ())] if sizes[(), ()] == most else [place for place, size in sizes.items() if size == most]
    if len(places) > 1:
        raise ToolkitError(
            f"The weights of init_from fit '{module}' in several ways, by the parts "
            f"{quoted('.'.join(here + there) for here, there in places)}. Give both models the same form, or pass the "
            f"part that is meant to run.track({module}=...), and give the learner another name."
        )
    return places[0]
