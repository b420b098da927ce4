"""How large a config may be. Whatever can multiply a config pays into a `Budget` before it is expanded."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NoReturn

import yaml

from toolkit.errors import ToolkitError

MOST_VALUES = 100_000
MOST_CHARACTERS = 10_000_000
MOST_LEVELS = 40
MOST_CONFIGS = 500
# An interpolation takes that much longer to read than a plain value.
_INTERPOLATION = 10


class Budget:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.values = self.characters = 0

    def spend(self, values: int = 0, characters: int = 0, level: int = 0) -> None:
        self.values += values
        self.characters += characters
        if level > MOST_LEVELS:
            self.refuse(f"is nested more than {MOST_LEVELS} levels deep", "Flatten it, and let no part contain itself.")
        if self.values > MOST_VALUES:
            self.refuse(f"expands to more than {MOST_VALUES:,} values")
        if self.characters > MOST_CHARACTERS:
            self.refuse(f"expands to more than {MOST_CHARACTERS:,} characters")

    def refuse(self, excess: str, remedy: str = "Keep large data in a file that the experiment reads.") -> NoReturn:
        raise ToolkitError(f"{self._subject} {excess}, which is the limit for a config. {remedy}")

    def add(self, value: Any, level: int = 0) -> "Budget":
        """Plain data. A part that stands in several places counts in each."""
        text = value if isinstance(value, str) else ""
        interpolations = text.count("${")
        self.spend(1 + _INTERPOLATION * interpolations, len(text), level)
        if interpolations:
            self.spend(level=bracket_depth(text))
        if isinstance(value, Mapping):
            self.spend(characters=sum(len(key) for key in value if isinstance(key, str)))
        for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
            self.add(item, level + 1)
        return self

    def add_yaml(self, text: str) -> "Budget":
        try:
            return self._add_events(text, yaml.CSafeLoader)
        except yaml.YAMLError:  # OmegaConf uses the slow parser, which accepts more and words its errors better
            self.values = self.characters = 0
            return self._add_events(text, yaml.SafeLoader)

    def _add_events(self, text: str, parser: Any) -> "Budget":
        """An alias costs what its anchor did, so nothing has to be built."""
        anchors: dict[str | None, tuple[int, int, int]] = {}
        # For each open list or section: its anchor, what was spent before it, and the deepest level within it.
        opened: list[list[Any]] = [[None, 0, 0, 0]]
        for event in yaml.parse(text, parser):
            level = deepest = len(opened) - 1
            before = self.values, self.characters
            if isinstance(event, yaml.CollectionStartEvent):
                anchors[event.anchor] = (0, 0, MOST_LEVELS + 1)
                opened.append([event.anchor, *before, level])
                self.spend(1, level=level)
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, values, characters, deepest = opened.pop()
                anchors[anchor] = (self.values - values, self.characters - characters, deepest - level + 1)
            elif isinstance(event, yaml.ScalarEvent):
                self.add(event.value, level)
                anchors[event.anchor] = (self.values - before[0], self.characters - before[1], 0)
            elif isinstance(event, yaml.AliasEvent):
                values, characters, height = anchors.get(event.anchor, (0, 0, 0))
                self.spend(values, characters, deepest := level + height)
            opened[-1][3] = max(opened[-1][3], deepest)
        return self


def bracket_depth(text: str) -> int:
    return max(accumulate(1 if each in "[{(" else -1 for each in re.findall(r"[][{}()]", text)), default=0)
