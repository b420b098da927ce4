"""The baseline to beat, on a run's own windows: python -m toolkit.experiments.dialog_lm.bigram RUN"""

import argparse
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from toolkit.experiments.dialog_lm.corpus import TOKENIZER, WINDOWS
from toolkit.experiments.dialog_lm.tokenizer import START, TurnTokenizer
from toolkit.experiments.dialog_lm.windows import Windows

_DISCOUNT = 0.75


class Bigram:
    """With interpolated Kneser-Ney smoothing."""

    def __init__(self, pairs: Iterable[tuple[int, int]], vocabulary: int) -> None:
        self._pairs, self._vocabulary = Counter(pairs), vocabulary
        self._followers = Counter(first for first, _ in self._pairs)
        self._forerunners = Counter(second for _, second in self._pairs)
        self._totals = Counter(first for first, _ in self._pairs.elements())

    def probability(self, first: int, second: int) -> float:
        fallback = (self._forerunners[second] + 1) / (len(self._pairs) + self._vocabulary)
        if not self._totals[first]:
            return fallback
        kept = max(self._pairs[first, second] - _DISCOUNT, 0)
        return (kept + _DISCOUNT * self._followers[first] * fallback) / self._totals[first]


def held_out_loss(run_dir: Path) -> float:
    """In nats a token, like the run's val/loss."""
    vocabulary = TurnTokenizer((run_dir / TOKENIZER).read_text(encoding="utf-8")).size
    bigram, val = Bigram(_pairs(Windows(run_dir / WINDOWS, "train")), vocabulary), Windows(run_dir / WINDOWS, "val")
    return -math.fsum(math.log(bigram.probability(*pair)) for pair in _pairs(val)) / val.token_count


def _pairs(windows: Windows) -> Iterator[tuple[int, int]]:
    return (pair for index in range(len(windows)) for pair in pairwise([START, *windows[index]]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print a bigram model's held-out loss.")
    parser.add_argument("run", type=Path, help="the folder of a dialog_lm run")
    folder = parser.parse_args().run
    if not (folder / WINDOWS / "stamp").exists():
        parser.error(f"{folder} has no {WINDOWS}. Give the folder of a dialog_lm run.")
    print(f"{held_out_loss(folder):.4f}")
