"""Score a policy on given prompts, and write down what it said."""

import json
from itertools import pairwise
from pathlib import Path

import torch

import toolkit
from toolkit.experiments.ppo_sentiment.policy import Top
from toolkit.experiments.ppo_sentiment.rollouts import Rollouts, Sampler, summarise


class Evaluator:
    """Every rank must make the same calls: all share the sampling, and the main one writes the files."""

    def __init__(self, run: toolkit.Run, sampler: Sampler, prompts: list[str], episodes: int, chunk: int) -> None:
        self._run, self._sampler, self._chunk = run, sampler, chunk
        self._prompts = [prompts[episode % len(prompts)] for episode in range(episodes)]

    def score(self, top: Top, path: Path | None = None) -> dict[str, float]:
        def sample(start: int) -> tuple[Rollouts, list[str]]:
            # The same draws for every policy and step, so that a difference in scores is less often luck.
            torch.manual_seed(self._run.config.seed + start)
            return self._sampler.roll_out(top, self._prompts[start : start + self._chunk])

        batches, chunks = zip(*self._run.map(sample, range(0, len(self._prompts), self._chunk)), strict=True)
        texts = [text for chunk in chunks for text in chunk]
        if path is not None and self._run.is_main:
            scores = torch.cat([each.scores for each in batches]).tolist()
            with path.open("w", encoding="utf-8") as file:
                for prompt, text, score in zip(self._prompts, texts, scores, strict=True):
                    print(json.dumps({"prompt": prompt, "text": text, "reward": score}, ensure_ascii=False), file=file)
        # A policy that has collapsed onto a few phrases repeats its pairs of tokens.
        pairs = [pair for each in batches for row in each.actions.tolist() for pair in pairwise(row)]
        return summarise(batches) | {"distinct_pairs": len(set(pairs)) / max(len(pairs), 1)}
