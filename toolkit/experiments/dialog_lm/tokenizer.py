"""A byte-level BPE tokenizer, with marks for a window's start and a turn's end."""

from collections.abc import Iterator
from typing import Self

from toolkit import ToolkitError

try:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
except ModuleNotFoundError as missing:
    raise ToolkitError(
        f"dialog_lm needs the package {missing.name}. Install toolkit's text extra: pip install 'toolkit[text]'."
    ) from None

_MARKS = ["<|start|>", "<|end_of_turn|>"]
START, END_OF_TURN = range(len(_MARKS))
SMALLEST_VOCABULARY = 256 + len(_MARKS)


class TurnTokenizer:
    def __init__(self, definition: str) -> None:
        """`definition` is the content of a tokenizer.json."""
        self.definition = definition
        self._bpe = Tokenizer.from_str(definition)
        self._bpe.encode_special_tokens = True  # a mark that someone typed is ordinary text
        self.size: int = self._bpe.get_vocab_size()

    @classmethod
    def train(cls, turns: Iterator[str], vocabulary: int) -> Self:
        bpe = Tokenizer(models.BPE())
        bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        # No prefix or suffix for subwords: with either, the trainer numbers tokens in a hash table's random order.
        trainer = trainers.BpeTrainer(
            vocab_size=vocabulary,
            special_tokens=_MARKS,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        bpe.train_from_iterator(turns, trainer)
        return cls(bpe.to_str())

    def encode(self, turn: str) -> list[int]:
        return [*self._bpe.encode(turn).ids, END_OF_TURN]

    def decode(self, tokens: list[int]) -> str:
        """With a blank line between turns."""
        text: str = self._bpe.decode(tokens, skip_special_tokens=False)
        return text.replace(_MARKS[START], "").replace(_MARKS[END_OF_TURN], "\n\n").strip()
