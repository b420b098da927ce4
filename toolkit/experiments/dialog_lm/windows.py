"""Windows of whole turns: cut them from dialogues, keep them on disk, and pad them into batches."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from toolkit.experiments.dialog_lm.tokenizer import START

SIDES = ("train", "val")
PADDING = -100
_TOKEN, _OFFSET = "<u4", "<u8"


def cut_windows(turns: Iterable[list[int]], context: int, most_turns: int) -> Iterator[list[int]]:
    """Every token lands in one window. Only a turn that is longer than the context is divided."""
    window: list[int] = []
    count = 0
    for turn in turns:
        for start in range(0, len(turn), context):
            piece = turn[start : start + context]
            if len(window) + len(piece) > context or count == most_turns:
                yield window
                window, count = [], 0
            window += piece
            count += 1
    if window:
        yield window


def write_windows(folder: Path, windows: Iterable[tuple[str, list[int]]]) -> None:
    """For each side, one file of all its tokens, and one of the place where each window ends."""
    with ExitStack() as stack:
        tokens = {side: stack.enter_context((folder / f"{side}.tokens").open("wb")) for side in SIDES}
        ends = {side: stack.enter_context((folder / f"{side}.ends").open("wb")) for side in SIDES}
        written = dict.fromkeys(SIDES, 0)
        for side, window in windows:
            written[side] += len(window)
            tokens[side].write(np.array(window, _TOKEN).tobytes())
            ends[side].write(np.array(written[side], _OFFSET).tobytes())


class Windows:
    """A data set over memory-mapped files."""

    def __init__(self, folder: Path, side: str) -> None:
        self._tokens = np.memmap(folder / f"{side}.tokens", _TOKEN, "r")
        self._ends = np.memmap(folder / f"{side}.ends", _OFFSET, "r")
        self.token_count = len(self._tokens)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> list[int]:
        window: list[int] = self._tokens[self._ends[index - 1] if index else 0 : self._ends[index]].tolist()
        return window


class TokenBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor


def collate(windows: list[list[int]]) -> TokenBatch:
    """Padded on the right, where causal attention never looks, to the longest of these windows."""
    return TokenBatch(
        pad_sequence([torch.tensor([START, *each[:-1]]) for each in windows], batch_first=True, padding_value=START),
        pad_sequence([torch.tensor(each) for each in windows], batch_first=True, padding_value=PADDING),
    )


def count_tokens(batch: TokenBatch) -> int:
    return int((batch.targets != PADDING).sum())
