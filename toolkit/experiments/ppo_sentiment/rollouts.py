"""Sample completions of prompts, and keep all that learning from them needs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from toolkit import ToolkitError
from toolkit.experiments.ppo_sentiment.policy import Cache, FrozenModel, Top

_GROUP = 256


class Rollouts(NamedTuple):
    """One row for each episode. Prompts are padded on the left, so completions fill the last columns."""

    hidden: Tensor  # the trunk's output, which no update can change
    present: Tensor
    actions: Tensor
    log_probs: Tensor
    reference_log_probs: Tensor
    values: Tensor
    scores: Tensor

    def rows(self, which: slice | Tensor) -> "Rollouts":
        return Rollouts(*(field[which] for field in self))


class Sampler:
    def __init__(self, frozen: FrozenModel, reward: Callable[[list[str]], Tensor], new_tokens: int) -> None:
        self._frozen, self._reward, self._new_tokens = frozen, reward, new_tokens
        self._device = next(frozen.reference.parameters()).device

    def check_room(self, prompts: list[str]) -> None:
        for prompt, tokens in zip(prompts, self._frozen.tokenizer(prompts)["input_ids"], strict=True):
            if len(tokens) + self._new_tokens > self._frozen.context:
                raise ToolkitError(
                    f"The prompt '{prompt[:40]}' has {len(tokens)} tokens and policy.new_tokens is {self._new_tokens}, "
                    f"but the model holds {self._frozen.context} in all. Shorten one of them."
                )

    def roll_out(self, top: Top, prompts: list[str]) -> tuple[Rollouts, list[str]]:
        """The episodes, and each one's prompt and completion as one text."""
        frozen = self._frozen
        tokens, present = self._encode(prompts)
        cache: Cache = {}
        columns = []
        for step in range(self._new_tokens):
            if step:
                present = functional.pad(present, (0, 1), value=True)
            hidden = frozen.trunk(tokens, present, cache)
            features, values = top(hidden, present, 1, cache)
            choices = frozen.log_probabilities(features[:, 0])
            tokens = draw(choices.exp())
            columns.append((hidden, tokens, choices.gather(1, tokens), values.to(choices.dtype)))
        hidden, actions, log_probs, values = (torch.cat(column, dim=1) for column in zip(*columns, strict=True))
        completions = frozen.tokenizer.batch_decode(actions.tolist(), clean_up_tokenization_spaces=False)
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        rollouts = Rollouts(hidden, present, actions, log_probs, log_probs, values, self._reward(texts))
        if top is not frozen.reference:
            rollouts = rollouts._replace(reference_log_probs=replay(frozen, frozen.reference, rollouts)[0])
        return rollouts, texts

    def _encode(self, prompts: list[str]) -> tuple[Tensor, Tensor]:
        rows = self._frozen.tokenizer(prompts)["input_ids"]
        width = max(map(len, rows))
        padded = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=self._device)
        return padded.clamp(min=0), padded >= 0


def replay(frozen: FrozenModel, top: Top, rollouts: Rollouts) -> tuple[Tensor, Tensor]:
    """The log probability that `top` gives each action, and its value of the state before that action."""
    features, values = top(rollouts.hidden, rollouts.present, rollouts.actions.shape[1])
    return frozen.log_probabilities(features).gather(2, rollouts.actions[..., None]).squeeze(2), values


def draw(probabilities: Tensor) -> Tensor:
    """A token for each row, by way of a group of tokens: multinomial spends a random number on every choice."""
    groups = functional.pad(probabilities, (0, -probabilities.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
    group = torch.multinomial(groups.sum(2), 1)
    return group * _GROUP + torch.multinomial(groups.take_along_dim(group[..., None], 1).squeeze(1), 1)


def summarise(batches: Sequence[Rollouts]) -> dict[str, float]:
    """Means over episodes. `kl` is the sampled estimate, in nats a completion."""
    own = torch.cat([each.log_probs for each in batches])
    reference = torch.cat([each.reference_log_probs for each in batches])
    return {
        "reward": float(torch.cat([each.scores for each in batches]).mean()),
        "kl": float((own - reference).sum(1).mean()),
        "perplexity": float((-reference.mean()).exp()),
    }
