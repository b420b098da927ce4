"""Prompts: the first words of sentences, split into those to train on and those held out."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from toolkit import ToolkitError
from toolkit.experiments.text_files import text_files

_SUFFIXES = (".txt", ".tsv")
_SUBJECTS = ("movie", "book", "hotel", "food", "phone", "service", "concert", "game", "camera", "ending")
_OPENINGS = ("The {} was", "This {} is", "That {} felt", "Their {} seemed", "Overall the {}")
BUILT_IN = [opening.format(subject) for subject in _SUBJECTS for opening in _OPENINGS]


def read_prompts(root: Path | None, words: int, held_out: float) -> tuple[list[str], list[str]]:
    """The training prompts and the held-out ones. Each occurs once, whatever its case, so none is in both."""
    sentences = BUILT_IN if root is None else (each for path in _files(root) for each in _sentences(path))
    distinct: dict[str, str] = {}
    for sentence in sentences:
        if prompt := " ".join(sentence.split()[:words]):
            distinct.setdefault(prompt.casefold(), prompt)
    if len(distinct) < 2:
        raise ToolkitError(
            f"{root} has {len(distinct)} different prompts of up to {words} words, but training and evaluation "
            "need one each. Add sentences, or raise data.prompt_words."
        )
    # Ordered by content, so that the split depends on neither the seed nor the files' order.
    prompts = [distinct[key] for key in sorted(distinct, key=lambda key: hashlib.sha256(key.encode()).digest())]
    count = min(max(round(held_out * len(prompts)), 1), len(prompts) - 1)
    return prompts[count:], prompts[:count]


def _files(root: Path) -> list[Path]:
    return text_files(root, _SUFFIXES, "a .txt or .tsv file of sentences")


def _sentences(path: Path) -> Iterator[str]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise ToolkitError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    # Not splitlines, which also breaks at characters that occur within real sentences.
    for number, line in enumerate(text.split("\n"), 1):
        if re.search("[\0\udc80-\udcff]", line):
            raise ToolkitError(f"{path}, line {number}, is not UTF-8 text. Save the file as UTF-8.")
        yield line.lstrip("\ufeff").partition("\t")[0]  # a label may follow the tab
