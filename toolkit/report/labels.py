"""Name runs, and groups of them, by the little that tells them apart."""

import os
from collections import Counter
from collections.abc import Sequence

from toolkit.config.keys import Config
from toolkit.record.values import shorten, spell

_MOST_SETTINGS, _WIDEST_VALUE, _WIDEST_NAME = 4, 16, 32


def short_labels(names: Sequence[str], settings: Sequence[Config], ids: Sequence[str]) -> list[str]:
    """A name that all share is left out. An id is added where nothing else is left to differ."""
    labels = [[shorten(name, _WIDEST_NAME)] if len(set(names)) > 1 else [] for name in names]
    for name in set(names):
        members = [index for index, each in enumerate(names) if each == name]
        keys = _telling_keys([settings[index] for index in members])
        for key in keys:
            values = {index: spell(settings[index][key]) for index in members if key in settings[index]}
            for index, value in zip(values, _short_values(list(values.values())), strict=True):
                labels[index].append(f"{shorten(_short_key(key, keys), _WIDEST_NAME)}={value}")
    texts = [" ".join(parts) or shorten(name, _WIDEST_NAME) for parts, name in zip(labels, names, strict=True)]
    counts = Counter(texts)
    return [f"{text} {each}" if counts[text] > 1 else text for text, each in zip(texts, ids, strict=True)]


def _telling_keys(settings: list[Config]) -> list[str]:
    """A key that only follows from earlier ones, as a warm-up from the steps, tells nothing. The seed comes last."""
    keys = dict.fromkeys(key for each in settings for key in each)
    chosen: list[str] = []

    def count_kinds(keys: list[str]) -> int:
        return len({repr([each.get(key, ...) for key in keys]) for each in settings})

    for key in sorted(keys, key=lambda key: (key == "seed", any(key not in each for each in settings))):
        if len(chosen) < _MOST_SETTINGS and count_kinds([*chosen, key]) > count_kinds(chosen):
            chosen.append(key)
    return chosen


def _short_key(key: str, keys: list[str]) -> str:
    """Its last part, unless another key ends alike."""
    last = key.rpartition(".")[2]
    return last if sum(each.rpartition(".")[2] == last for each in keys) == 1 else key


def _short_values(values: list[str]) -> list[str]:
    """Long ones, such as paths, lose the start that they share. Numbers are rounded while they stay apart."""
    try:
        rounded = [each if each.lstrip("-").isdecimal() else f"{float(each):.3g}" for each in values]
        values = rounded if len(set(rounded)) == len(set(values)) else values
    except ValueError:
        shared = os.path.commonprefix(values)  # noqa: RUF071 (they need not be paths)
        start = max(map(shared.rfind, "/_-. ")) + 1
        if start > 3 and max(map(len, values)) > _WIDEST_VALUE:
            values = [f"...{each[start:]}" for each in values]
    return [shorten(each, _WIDEST_VALUE) for each in values]
