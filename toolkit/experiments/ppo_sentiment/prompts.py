"""Prompts: the first words of sentences, split into those to train on and those held out."""

import hashlib
from pathlib import Path

from toolkit import ToolkitError
from toolkit.experiments.ppo_sentiment.sentences import read_sentences
from toolkit.experiments.text_files import text_files

_SUBJECTS = ("movie", "book", "hotel", "food", "phone", "service", "concert", "game", "camera", "ending")
_OPENINGS = ("The {} was", "This {} is", "That {} felt", "Their {} seemed", "Overall the {}")
BUILT_IN = [opening.format(subject) for subject in _SUBJECTS for opening in _OPENINGS]


def read_prompts(root: Path | None, words: int, held_out: float) -> tuple[list[str], list[str]]:
    """The training prompts and the held-out ones. Each occurs once, whatever its case, so none is in both."""
    sentences = BUILT_IN if root is None else (each for path in _files(root) for each in read_sentences(path))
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
    return text_files(root, (".txt", ".tsv"), ".csv", "a .txt, .tsv or .csv file of sentences")
