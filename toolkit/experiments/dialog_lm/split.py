"""Choose the dialogues to hold out by their content, so that copies of one all fall on the same side."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from toolkit import ToolkitError
from toolkit.experiments.dialog_lm.dialogues import read_dialogues
from toolkit.experiments.dialog_lm.transcripts import PASSAGE_TURNS, Dialogue


class Split:
    """Making one reads, and so checks, every line of the corpus."""

    def __init__(self, files: list[Path], held_out: float) -> None:
        self._files, self._characters = files, 0
        lowest, self._highest = 1.0, 0.0
        for dialogue in read_dialogues(files):
            lot = _lot(dialogue)
            lowest, self._highest = min(lowest, lot), max(self._highest, lot)
            self._characters += sum(map(len, dialogue))
        if lowest >= self._highest:
            raise ToolkitError(
                f"{files[0] if len(files) == 1 else files[0].parent} has fewer than two different dialogues, one to "
                f"train on and one to hold out. In text, a dialogue ends at a line of --- or after {PASSAGE_TURNS} "
                "turns, and a label that stands alone needs a blank line above it."
            )
        self._threshold = max(held_out, lowest)

    def __iter__(self) -> Iterator[tuple[str, Dialogue]]:
        """Each dialogue after its side, `train` or `val`. Neither side is empty."""
        for dialogue in read_dialogues(self._files):
            lot = _lot(dialogue)
            yield "val" if lot <= self._threshold and lot < self._highest else "train", dialogue

    def training_turns(self, characters: int) -> Iterator[str]:
        """About that much text at most, drawn from all over the corpus."""
        least = min(1 - characters / max(self._characters, 1), self._highest)
        return (turn for side, dialogue in self if side == "train" and _lot(dialogue) >= least for turn in dialogue)


def _lot(dialogue: Dialogue) -> float:
    return int.from_bytes(hashlib.sha256(json.dumps(dialogue).encode()).digest()[:6]) / 2**48
