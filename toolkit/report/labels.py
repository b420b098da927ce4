"""Name runs, and groups of them: as their users named their folders, or by the little that tells them apart."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from toolkit.config.keys import Config
from toolkit.config.paths import Place, Url
from toolkit.record.find import RUNS
from toolkit.record.values import shorten, spell

_MOST_SETTINGS, _WIDEST_VALUE, _WIDEST_NAME = 4, 16, 32
_WIDEST_FOLDER = 48
_LETTER = re.compile(r"[^\W\d_]")
_ARCHIVE = re.compile(r"\.(zip|tar\.gz|tgz)$")


def chosen_names(runs: Sequence[tuple[Place, str]]) -> list[str]:
    """For each run's path and name, what its user called its folder. Empty where toolkit or Hydra chose.

    It has as many of the folders above as it takes to tell it from the others, as in `baseline/run`.
    """
    paths = [Path(f"/{path}" if isinstance(path, Url) else os.path.abspath(path)) for path, _ in runs]  # noqa: PTH100 (a link's name is chosen too)
    depth = len(Path(os.path.commonpath([path.parent for path in paths])).parts)
    tails = [(*path.parts[depth:-1], _ARCHIVE.sub("", path.name)) for path in paths]

    def chosen(parts: tuple[str, ...], name: str) -> str:
        # A new run's, a sweep's point's, and an archive's.
        if re.fullmatch(rf".*-\d{{8}}-\d{{6}}-[0-9a-f]+|{re.escape(name)}-[0-9a-f]{{10}}|[0-9a-f]{{8}}", parts[-1]):
            return next((each for each in parts[-2:-1] if each != RUNS.name and _LETTER.search(each)), "")
        for count in range(1, len(parts) + 1):
            is_unique = sum(each[-count:] == parts[-count:] for each in tails) == 1
            if is_unique and _LETTER.search(text := "/".join(parts[-count:])):
                return text
        return ""

    return [chosen(parts, name) for parts, (_, name) in zip(tails, runs, strict=True)]


def shared_name(names: Sequence[str]) -> str:
    """For the seeds of a setting, such as `wide-seed*`. Empty unless their names differ only in numbers."""
    pieces = [re.split(r"(\d+)", name) for name in names]
    if len({tuple(each[::2]) for each in pieces}) > 1:
        return ""
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in zip(*pieces, strict=True))


def with_chosen_names(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    """A chosen name takes the place of the label, unless several have it."""
    names = [name if len(name) <= _WIDEST_FOLDER else f"{name[:20]}...{name[23 - _WIDEST_FOLDER :]}" for name in names]
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name} {label}".lstrip()
        for name, label in zip(names, labels, strict=True)
    ]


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
