"""Find the top-level keys that look like mistyped keys of ours."""

import re
from typing import Any

from toolkit.config.keys import Config
from toolkit.config.schema import rules
from toolkit.config.validate import Rule

_RULES = rules()
_OTHER_WORDS = {"bags", "devices", "feed", "lags", "need", "seek", "seen", "speed", "taps", "threats", "walkers"}
_OTHER_WORDS |= {"prerank", "rerank"}


def near_misses(config: Config, spelling: dict[str, str]) -> dict[str, str]:
    """Each such key that no interpolation reads, with the key that it resembles."""
    interpolations = " ".join(text.partition("${")[2] for text in spelling.values())
    read = set(re.findall(r"[\w-]+", interpolations))
    meant = {key: _meant(key, value) for key, value in config.items() if key not in _RULES and key not in read}
    return {key: ours for key, ours in meant.items() if ours}


def _meant(key: str, value: Any) -> str | None:
    section, dot, inner = key.partition(".")
    if dot and isinstance(_RULES.get(section), dict):
        return f"{section}: {{{inner}: ...}}"
    typed = _letters(key)
    for name, rule in _RULES.items():
        ours = _letters(name)
        if typed == ours:
            return name
        if typed in _OTHER_WORDS or not _within(typed, ours, 2 if len(ours) >= 9 else 1):
            continue
        # One slip in a long name is no accident. A plural or a short name may be a key in its own right.
        is_misspelt = len(ours) >= 7 and _within(typed, ours, 1) and not typed.startswith(ours.removesuffix("s"))
        if is_misspelt or _fits(value, rule):
            return name
    return None


def _letters(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()


def _fits(value: Any, rule: Rule | dict[str, Rule]) -> bool:
    if isinstance(rule, Rule):
        return value is not None and rule.holds(value)
    return isinstance(value, dict) and bool(value.keys() & rule.keys())


def _within(typed: str, word: str, slips: int) -> bool:
    """A slip adds, drops or replaces a letter, or swaps two."""
    if typed == word or not slips:
        return typed == word
    if typed[:1] == word[:1]:
        return _within(typed[1:], word[1:], slips)
    rests = [(typed[1:], word), (typed, word[1:]), (typed[1:], word[1:])]
    rests += [(typed[2:], word[2:])] if typed[:2] == word[1::-1] else []
    return any(_within(*rest, slips - 1) for rest in rests)
