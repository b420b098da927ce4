"""Score the model on held-out windows, and let it carry on dialogues."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import toolkit
from toolkit.experiments.dialog_lm.corpus import Corpus
from toolkit.experiments.dialog_lm.model import DialogueModel
from toolkit.experiments.dialog_lm.settings import SampleSettings
from toolkit.experiments.dialog_lm.tokenizer import END_OF_TURN, START
from toolkit.experiments.dialog_lm.training import token_loss
from toolkit.experiments.dialog_lm.windows import TokenBatch, collate, count_tokens


class Evaluator:
    """Every rank must make the same calls, and gets the same results."""

    def __init__(self, run: toolkit.Run, model: DialogueModel, corpus: Corpus, batch_size: int) -> None:
        self._run, self._model, self._corpus, self._batch_size = run, model, corpus, batch_size

    def loss(self) -> float:
        """In nats a token, over all held-out tokens."""

        def summed_loss(batch: TokenBatch) -> float:
            return float(token_loss(self._model, batch)) * count_tokens(batch)

        with self._without_dropout():
            sums = self._run.map(summed_loss, self._corpus.val, batch_size=self._batch_size, collate=collate)
        return math.fsum(sums) / self._corpus.val.token_count

    def samples(self, settings: SampleSettings) -> list[str]:
        def sample(number: int) -> str:
            tokens = [START, *self._opening(number, settings)]
            for _ in range(settings.new_tokens):
                tokens.append(self._next_token(tokens, settings.temperature))
            return self._corpus.tokenizer.decode(tokens)

        with self._without_dropout():
            return self._run.map(sample, range(settings.count))

    def _opening(self, number: int, settings: SampleSettings) -> list[int]:
        if settings.prompt is not None:
            return self._corpus.tokenizer.encode(settings.prompt)
        window = self._corpus.val[number * len(self._corpus.val) // settings.count]
        return window[: window.index(END_OF_TURN) + 1] if END_OF_TURN in window else window

    def _next_token(self, tokens: list[int], temperature: float) -> int:
        recent = torch.tensor([tokens[-self._model.shape.context :]], device=self._run.device)
        last = torch.zeros_like(recent, dtype=torch.bool)
        last[0, -1] = True
        return int(torch.multinomial((self._model(recent, last).float() / temperature).softmax(-1), 1))

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        self._model.eval()
        yield
        self._model.train()
