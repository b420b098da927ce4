"""A GPT-2 cut in two: a frozen trunk that the policy shares with its reference, and the layers above it."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit import ToolkitError

# For each block, the keys and values of the tokens so far.
Cache = dict[nn.Module, Tensor]
_NEVER = -1e4  # finite, so that it is safe in every precision


class Top(nn.Module):
    """The layers above the trunk. A copy of them is all that is trained and checkpointed."""

    def __init__(self, blocks: Iterable[nn.Module], norm: nn.Module) -> None:
        super().__init__()
        self.blocks, self.norm = nn.ModuleList(blocks), norm
        self.value_head: nn.Linear | None = None

    def forward(self, hidden: Tensor, present: Tensor, last: int, cache: Cache | None = None) -> tuple[Tensor, Tensor]:
        """The features and state values of the `last` positions. Without a value head, the values are 0."""
        hidden = _through(self.blocks, hidden, present, cache)[:, -last:]
        if self.value_head is None:
            return self.norm(hidden), hidden.new_zeros(hidden.shape[:2])
        # Not from `norm`, whose gains make a few features a hundred times larger than the rest.
        return self.norm(hidden), self.value_head(functional.layer_norm(hidden, hidden.shape[-1:])).squeeze(-1)


class FrozenModel:
    """The pretrained model. Its own top layers are the reference."""

    def __init__(self, network: Any, tokenizer: Any, tuned_layers: int, temperature: float) -> None:
        config = network.config
        if config.model_type != "gpt2" or config.scale_attn_by_inverse_layer_idx or not config.scale_attn_weights:
            raise ToolkitError(
                f"policy.model is a {config.model_type} model, but must be a GPT-2 with the standard attention "
                "scale, such as distilbert/distilgpt2 or openai-community/gpt2."
            )
        if tuned_layers > config.n_layer:
            raise ToolkitError(f"policy.tuned_layers is {tuned_layers}, but the model has {config.n_layer}. Lower it.")
        self.tokenizer, self.context = tokenizer, config.n_positions
        self._body, self._output, self._temperature = network.transformer, network.lm_head.weight, temperature
        self._trunk = self._body.h[:-tuned_layers]
        self.reference = Top(self._body.h[-tuned_layers:], self._body.ln_f)
        # Completions have a fixed length, which the model would otherwise fill with blank lines.
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
        allowed = [token for token, text in enumerate(texts) if text.strip() and "\n" not in text]
        self._bias = self._output.new_full(self._output.shape[:1], _NEVER)
        self._bias[allowed] = 0

    def trainable_top(self, with_value_head: bool) -> Top:
        # Left in eval mode: dropout would make a probability differ from the one it was sampled with.
        top = deepcopy(self.reference).requires_grad_(True)
        if with_value_head:
            top.value_head = nn.Linear(self._output.shape[1], 1)
            nn.init.zeros_(top.value_head.weight)
            nn.init.constant_(top.value_head.bias, 0.5)  # the middle of the reward's range
        return top

    def trunk(self, tokens: Tensor, present: Tensor, cache: Cache | None = None) -> Tensor:
        """`present` is false at padding, and covers the cached tokens as well as `tokens`."""
        positions = (present.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        return _through(self._trunk, self._body.wte(tokens) + self._body.wpe(positions), present, cache)

    def log_probabilities(self, features: Tensor) -> Tensor:
        logits = functional.linear(features / self._temperature, self._output, self._bias)
        return logits.log_softmax(-1, dtype=self._output.dtype)


def _through(blocks: Iterable[Any], hidden: Tensor, present: Tensor, cache: Cache | None) -> Tensor:
    """GPT-2's blocks, run from their parts: the blocks' own arguments change between versions of transformers."""
    keys = torch.arange(present.shape[1], device=present.device)
    queries = keys[-hidden.shape[1] :, None]
    # Padding sees itself, since a softmax over nothing is NaN.
    visible = (keys < queries) & present[:, None, None, :] | (keys == queries)
    for block in blocks:
        attention = block.attn
        heads = attention.c_attn(block.ln_1(hidden)).unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        query, memory = heads[0], heads[1:]
        if cache is not None:
            memory = cache[block] = torch.cat([cache[block], memory], dim=3) if block in cache else memory
        mixed = functional.scaled_dot_product_attention(query, memory[0], memory[1], visible)
        hidden = hidden + attention.c_proj(mixed.transpose(1, 2).flatten(2))
        hidden = hidden + block.mlp(block.ln_2(hidden))
    return hidden
